"""`make gpu-check`: on a real card, test all that the simulated one cannot. See docs/gpu-check.md."""
