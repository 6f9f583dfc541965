"""Linear projections. Each method is a module of its name: see `method.py`."""
