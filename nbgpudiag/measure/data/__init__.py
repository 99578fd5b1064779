"""Observing DataLoaders, their workers and their batches."""
