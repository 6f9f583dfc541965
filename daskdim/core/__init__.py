"""Rows, moments, standardising and spectra, on NumPy arrays."""
