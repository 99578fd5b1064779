"""The command line: `python -m nbgpudiag`."""
