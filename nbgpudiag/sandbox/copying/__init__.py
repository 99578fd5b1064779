"""Serializes what a cell can reach, only reading it, and loads a fresh copy for each rerun."""
