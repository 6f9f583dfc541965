"""What all fits and all fitted models share."""
