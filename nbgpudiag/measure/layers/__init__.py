"""Measuring a step by layer. All of it is too costly for the live run, and is used in a rerun only."""
