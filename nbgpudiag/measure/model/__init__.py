"""Inspecting the user's model and variables between steps."""
