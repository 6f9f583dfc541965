"""Applying a model to data as it arrives."""
