"""Rerunning a cell with a change, leaving no trace. Start at `experiment.py`.

- A click: `experiment` (one what-if), `tuning`, `growth`, `tracing`, `layer_profiling`, and the folder `fitting`.
- The buttons: `offers`, with `line_offers`, `memory_offers` and the folder `proposals`; their limits in `time_limit`.
- Their predicted gains: `prediction`, from `step_model`, `step_fit` and `step_changes`.
- What can be changed: the folder `changes`. Its patches use `loader_overrides`, `first_step`, `autocast` and others.
- Measuring: `trials` sends a `timed_rerun` to the sandbox, where `timing` times it.
- Judging: `interval`, `same_results` and `caveats`; `failures` for a rerun without a result.
- The code to keep: `keep` writes it with `source_edit` and the folder `editing`, and `keep_check` runs it.

Throughout, a *trial* is one measured rerun, and `blank` is an `Experiment` that has its label and changes but no
result yet.
"""
