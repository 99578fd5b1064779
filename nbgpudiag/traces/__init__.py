"""Reading `torch.profiler` traces into records. Owns their format."""
