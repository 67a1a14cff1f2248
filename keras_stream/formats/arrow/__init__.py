"""Parquet and Arrow files, and DataFrames."""
