"""The entry point of `python -m nbgpudiag`."""

import sys

from nbgpudiag.cli.command import main

if __name__ == "__main__":
    sys.exit(main())
