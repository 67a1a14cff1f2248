"""NumPy, HDF5 and Zarr arrays."""
