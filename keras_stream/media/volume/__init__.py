"""Scans: voxels, and where they lie in space."""
