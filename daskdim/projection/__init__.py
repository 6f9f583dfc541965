"""Linear projections."""
