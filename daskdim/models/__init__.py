"""Fitted models, and the layout that takes labelled xarray data to rows and back."""
