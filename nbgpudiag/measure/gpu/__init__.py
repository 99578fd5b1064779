"""Readings of the GPUs over time."""
