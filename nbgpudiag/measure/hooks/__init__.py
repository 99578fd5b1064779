"""The patches on PyTorch through which the loop is observed."""
