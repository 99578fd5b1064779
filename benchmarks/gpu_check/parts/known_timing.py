"""The self-test, and the loops of `make accuracy` whose kernels take a known time."""

from benchmarks.gpu_check.steps import Step
from nbgpudiag.cli import selftest, selftest_report

LOOP_S = 5.0  # as in `python -m nbgpudiag --self-test`


def run_self_test(results):
    measured = selftest.measure_machine("cuda", LOOP_S)
    for loop in measured.loops:
        for row in selftest_report.judge_loop(loop):
            name = f"{row.loop}: {row.figure}"
            figures = f"{row.measured}; truly {row.true}; by torch.profiler {row.traced}"
            if row.result == "unknown":
                results.skip(name, figures)
            else:
                results.check(name, row.result == "ok", figures)
    results.tables.write_text("\n\n".join([selftest_report.describe_overhead(measured.overhead), *measured.notes]))


def run_accuracy(results):
    from benchmarks import accuracy

    for loop, checks in accuracy.judge_phases():
        for check in checks:
            results.check(f"{loop}: {check.figure}", check.holds, f"{check.measured}; truly {check.truth}")


def steps():
    return [Step("The self-test", run_self_test), Step("Loops of known timing", run_accuracy)]
