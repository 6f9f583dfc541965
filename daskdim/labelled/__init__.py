"""From xarray's variables and labels to rows, and back."""
