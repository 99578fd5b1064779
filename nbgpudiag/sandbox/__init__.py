"""Reruns a cell on a copy of its state, in a process that the system confines. Start at `sandbox.py`."""
