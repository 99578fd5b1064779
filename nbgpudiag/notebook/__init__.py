"""The magics, running a cell, and the panel's life in the kernel.

`magics` parses the `options` and compiles the `cell`. `profiling` measures it, and `reporting` shows the result in a
`panel`, which is made of `panel_outputs`, `updates`, a `stop_button` and `rerun_controls`. `clear_output` keeps
the panel in place below a cell that clears its output, and `page_listener` brings it back after a reload.
"""
