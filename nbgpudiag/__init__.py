"""Find out why a PyTorch training cell is slow on its GPU, and what a fix would gain."""

from nbgpudiag.api import profile
from nbgpudiag.compare_runs import compare
from nbgpudiag.comparison import Comparison
from nbgpudiag.errors import Error
from nbgpudiag.freeing import free_memory
from nbgpudiag.reading import load
from nbgpudiag.run import Run, last_run
from nbgpudiag.version import __version__

__all__ = ["Comparison", "Error", "Run", "__version__", "compare", "free_memory", "last_run", "load", "profile"]


def load_ipython_extension(shell: object) -> None:
    """Register the magics. IPython calls this for `%load_ext nbgpudiag`."""
    from nbgpudiag.notebook import magics

    magics.load(shell)


def unload_ipython_extension(shell: object) -> None:
    """Remove the magics. IPython calls this for `%unload_ext nbgpudiag`."""
    from nbgpudiag.notebook import magics

    magics.unload(shell)
