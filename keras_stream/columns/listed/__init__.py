"""Columns that are held whole, beside a list of files."""
