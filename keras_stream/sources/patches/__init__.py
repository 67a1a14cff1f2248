"""Patches of the scenes of another source."""
