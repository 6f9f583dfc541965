"""Distances, outlier scores and their thresholds."""
