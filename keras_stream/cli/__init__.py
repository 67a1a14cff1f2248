"""The `keras-stream` command."""
