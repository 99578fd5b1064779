"""GPU memory: its peak through a run, and who holds it."""
