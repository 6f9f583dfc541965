"""Reading, mapping and reducing blocks of rows, on Dask. `chunked` and `lazy` load dask.array."""
