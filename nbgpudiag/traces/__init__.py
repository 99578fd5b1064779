"""Taking `torch.profiler` traces and reading them into records. The only package that knows their format.

A file goes through these modules in order:

1. `chrome_format` parses it, with `json_stream`, into the types of `events`.
2. `traced_loop` finds the training loop in the events, with `event_index`, `step_edges` and `host_phases`.
3. `to_record` builds the record, with `kernel_summary`, `gpu_queue`, `step_times` and `line_samples`.
   The last reads Python frames with `frame_names`.

`interval_set` does their arithmetic on time. `capture` runs the profiler for `run.trace()` and the self-test.
"""
