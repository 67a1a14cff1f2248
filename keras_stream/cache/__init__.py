"""Keeps decoded samples on disk, for later passes and later runs."""
