"""The rerun's own process: starting, confining and ending it."""
