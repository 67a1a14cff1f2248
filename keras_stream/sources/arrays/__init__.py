"""Rows of arrays, and a file of arrays for each sample."""
