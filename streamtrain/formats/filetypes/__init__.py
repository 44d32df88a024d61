"""One module per file type, such as HDF5, Parquet or video."""
