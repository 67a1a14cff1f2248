"""Runs tasks on processes or threads. It knows nothing of samples."""
