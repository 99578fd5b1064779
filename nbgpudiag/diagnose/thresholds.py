"""The thresholds that several rules share. One that a single module uses stands at the top of that module."""

# The share of its time that a thread queues for a core, from which the machine counts as crowded.
# One busy process too many on two cores gives a third.
CROWDED_SHARE = 0.25

# Copies or synchronizing calls in one step, from which their number is the problem.
# A batch of several tensors, or a few logged values, needs fewer.
MANY_CALLS_A_STEP = 8

# The share of the time of making a batch, from which loading counts as waiting for I/O.
# From there, removing all of its computation could not double its speed.
MOSTLY_WAITING_SHARE = 0.5

# The share of the loop's time from which one line is worth naming.
# Smaller lines are the ordinary cost of a Python loop.
NOTABLE_LINE_SHARE = 0.05

VOLTA = 7.0  # the first compute capability with tensor cores, and the first for which torch.compile makes kernels
AMPERE = 8.0  # the first with bfloat16 and TF32 in hardware
