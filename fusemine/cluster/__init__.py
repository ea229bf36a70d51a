"""Mining, compiling and timing on the workers of a Dask cluster. Dask is imported only to connect."""
