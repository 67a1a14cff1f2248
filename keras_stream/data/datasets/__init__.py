"""What a path holds, for the command line and `pack`. A kind of data adds its own `dataset.py`."""
