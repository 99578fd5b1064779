"""Reruns that ask whether a step fits the GPU's memory, and not how fast it is. Start at `largest_batch.py`."""
