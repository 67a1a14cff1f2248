"""Cuts scenes into tiles, and blends what a model gives for those into whole results."""
