"""Speed, memory and accuracy on real time. docs/testing.md lists the benchmarks."""
