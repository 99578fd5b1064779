"""Stack sampling: time by line and activity."""
