"""Memory: the GPU's peak through a run and who holds it, and the host's against the job's limit."""
