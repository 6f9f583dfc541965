"""Mathematics on NumPy arrays. Nothing here knows about Dask or xarray."""
