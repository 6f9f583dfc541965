"""Passes over an archive, on Dask. `chunked` and `lazy` load dask.array, so they are imported where used."""
