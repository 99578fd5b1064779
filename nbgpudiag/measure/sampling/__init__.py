"""Stack sampling: where a thread's time goes, by line of the user's code and by activity.

`timer` interrupts the main thread, `sampler` schedules and adds up the stack samples, `activity` classifies a stack,
and `lines` joins these for the training thread. The other modules serve one of those, or find the data's files.

A *spot* is what one stack sample found, and a *tally* is the time by spot. A *glance* is a look at a stack from the
watching thread, which corrects the timer's stack samples, or takes their place where there is no timer.
"""
