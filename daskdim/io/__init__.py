"""Paths and stores, safe writes, and the model format."""
