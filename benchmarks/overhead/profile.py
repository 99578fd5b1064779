"""Where the overhead goes, by the accounts that nbgpudiag keeps of its own time."""

from benchmarks.overhead import steady, whole_runs
from benchmarks.overhead.pair import started_pair

_IMPORT = "from benchmarks.overhead.readings import read_costs"


def profile_loop(name, device, from_s, seconds):
    """Each source's share of the `seconds` that begin `from_s` into a run."""
    with started_pair(**steady.variables_for(device)) as pair:
        steady.set_up(pair, name)
        pair.measured.check(_IMPORT)
        first = f"run_for(loop, {from_s}, together=False)\n" if from_s else ""
        return _shares(pair.measured, first, f"run_for(loop, {seconds}, together=False)")


def profile_workload(path):
    """Each source's share of a whole run."""
    with whole_runs.pair_for(path) as (pair, train):
        pair.measured.check(_IMPORT)
        return _shares(pair.measured, "", train)


def _shares(kernel, first, code):
    kernel.check(f"%%gpudiag\n{first}before_ = read_costs()\n{code}\nafter_ = read_costs()")
    before, after = kernel.value("before_"), kernel.value("after_")
    seconds = after.pop("wall") - before["wall"]
    return {source: (after[source] - before[source]) / seconds for source in after}
