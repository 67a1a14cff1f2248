"""Clips of video."""
