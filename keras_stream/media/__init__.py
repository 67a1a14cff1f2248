"""Bytes to arrays. Nothing here knows of data sets."""
