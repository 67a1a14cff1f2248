"""Bytes to arrays and back. Nothing here opens a data set or imports an ML framework."""
