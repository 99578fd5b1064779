"""Timing a sample of the steps by phase, and aggregating the results."""
