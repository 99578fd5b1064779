"""Editing copies of the user's source, and rerunning a cell with those. Nothing of the user's is ever edited."""
