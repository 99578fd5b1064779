"""Diagnosis: a pure function from a record to findings.

`engine.diagnose` is the entry point. It checks the `preconditions`, applies each of `rules.RULES` to a
`context.Context`, and has `ranking` put the causes in order. The other modules here hold what several rules share, the
forecasts of time and memory, the sizing of workers and batches for the what-ifs, and the verdict of a run that failed.
"""
