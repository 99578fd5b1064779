"""Running a cell again, and `--against`, in real kernels."""

import pytest

# The pauses are far enough apart for any machine's noise.
SLOW = "for _ in range(12):\n    time.sleep(0.06)\n    step(torch.rand(8, 4))\n"
FAST = SLOW.replace("0.06", "0.0")
SINCE_LAST = "nbgpudiag.last_run().since_last"


def test_a_second_run_is_compared_with_the_cells_last_or_with_the_one_named(kernel):
    kernel.run(f"%%gpudiag -o slow --save slow.json\n{SLOW}", cell_id="since-last")
    assert kernel.value("slow.since_last is None")
    reply = kernel.run(f"%%gpudiag\n{FAST}", cell_id="since-last")
    assert kernel.value(f"{SINCE_LAST}.speedup") > 2
    assert "the last run" in reply.twin["text/plain"]
    assert "2, edited" in reply.twin["text/html"]
    for name in "slow", "slow.json":
        kernel.run(f"%%gpudiag --against {name}\n{FAST}", cell_id="since-last")
        assert kernel.value(f"{SINCE_LAST}.speedup") > 2
        assert kernel.value(f"{SINCE_LAST}.change.baseline") == name
    kernel.check("del slow")


def test_the_history_keeps_nothing_of_the_users_alive(kernel):
    kernel.check("held = torch.rand(8, 4); alive = weakref.ref(held)")
    kernel.run("%%gpudiag --no-panel\nfor _ in range(8):\n    step(held)", cell_id="holds")
    kernel.check("first = weakref.ref(nbgpudiag.last_run()); del held")
    kernel.run(f"%%gpudiag --no-panel\n{FAST}", cell_id="holds")
    assert kernel.value(f"gc.collect() >= 0, {SINCE_LAST}.speedup > 0, alive(), first()") == (True, True, None, None)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nothing", "no such variable or file"),
        ("model", "is a Sequential, not a Run"),
        ("empty", "fewer than 3 steps"),
        ("notes.txt", "not a run saved by nbgpudiag"),
        ("''", "needs the name"),
    ],
)
def test_a_bad_baseline_is_a_usage_error_before_the_cell_runs(kernel, name, cause):
    kernel.check("empty = nbgpudiag.Run(nbgpudiag.record.model.Record(1.0)); open('notes.txt', 'w').write('hello');")
    reply = kernel.run(f"%%gpudiag --against {name}\nran_against = True")
    assert reply.error == "UsageError"
    assert cause in reply.printed
    assert not kernel.value("'ran_against' in globals()")
