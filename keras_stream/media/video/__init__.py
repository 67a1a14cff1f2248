"""Frames of video."""
