"""The command line, `python -m nbgpudiag`. `command` parses it and starts one of three things:

- A batch job. `script` runs the user's script, and `batch` measures it and delivers the report to the place that
  `destination` chooses. `launcher` reads what torchrun or srun says about the process.
  `reruns` makes the what-ifs afterwards, of the cell in `script_cell`. `terminal` writes their output.
- A comparison of two saved runs, in `compare`.
- The self-test. `selftest` measures the loops of `known_loops`, and `selftest_report` judges and words the results.
"""
