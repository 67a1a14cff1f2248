"""Order, batching, workers and buffers. Nothing here knows a file format."""
