"""Windows over the rows of time series."""
