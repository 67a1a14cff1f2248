"""Scans in three dimensions, with their masks or labels."""
