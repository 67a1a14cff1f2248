"""What runs on a worker: reading, changing and stacking samples."""
