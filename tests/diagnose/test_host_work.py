"""`host-code` and `sync-stall` rest on what was measured at a line, and never on its text."""

import keyword
import random
import re
from dataclasses import fields, is_dataclass, replace

import pytest
from recorded_runs import NAMES, RECORDINGS, expected, recorded

from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.diagnose.line_advice import advise_on_top_line
from nbgpudiag.record.model import LineSample, Location
from tests.workloads import check

LINE_NAMES = sorted(f"lines/{path.stem}" for path in (RECORDINGS / "lines").glob("*.json"))
# Names that a rule which read the text would take for something else.
MISLEADING = ("np", "plt", "sleep", "save", "log", "print", "shuffle", "randperm", "empty_cache", "cv2", "open", "iloc")


def with_other_names(value, rename):
    """A copy of a record, or of any part of one, with `rename` applied to each identifier in its lines."""
    if isinstance(value, Location):
        return replace(value, source=re.sub(r"[A-Za-z_]\w*", rename, value.source))
    if is_dataclass(value):
        parts = {field.name: with_other_names(getattr(value, field.name), rename) for field in fields(value)}
        return replace(value, **parts)
    if type(value) is tuple:
        return tuple(with_other_names(part, rename) for part in value)
    return value


def renaming(seed):
    generator = random.Random(seed)
    names = {}

    def rename(match):
        if keyword.iskeyword(match[0]):
            return match[0]
        return names.setdefault(match[0], generator.choice([*MISLEADING, *"abcdefghijkl"]))

    return rename


@pytest.mark.parametrize("name", NAMES + LINE_NAMES)
def test_renaming_changes_no_finding_and_no_advice(name):
    def verdicts(record):
        return [(each.id, each.share, str(each.location), each.title, each.advice) for each in diagnose(record)]

    record = recorded(name)
    for seed in range(4):
        assert verdicts(with_other_names(record, renaming(seed))) == verdicts(record), seed


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("histograms_in_gradient_hooks", "in fewer steps"),
        ("gradient_solved_on_the_cpu", "torch operations on the GPU"),
        ("norms_read_in_module_hooks", "Keep running sums"),
        ("cache_emptied_every_step", "Remove this call"),
        ("mask_stops_the_overlap", "Keep every shape fixed"),
        ("filter_in_numpy_inside_forward", "ahead of the step"),
        ("alignment_in_python_inside_forward", "ahead of the step"),
        ("shuffle_every_step", "Shuffle once an epoch"),
    ],
)
def test_the_cause_has_its_line_and_its_own_advice(name, advice):
    first, *others = diagnose(recorded(f"lines/{name}"))
    assert first.id in check.accepted(expected(name)["finding"])
    assert expected(name)["line"] in first.location.source
    assert advice in first.advice
    assert all(finding.share < 0.2 for finding in others if finding.id == "launch-bound")


def test_a_slow_line_is_not_reported_again_for_its_own_wait():
    record = recorded("lines/gradient_percentiles_in_module_hooks")
    assert [finding.id for finding in diagnose(record)] == ["host-code"]
    elsewhere = Location("Cell 2", 9, "print(loss.cpu())")
    calls = tuple(replace(call, location=elsewhere) for call in record.calls)
    samples = tuple(sample for sample in record.samples if sample.phase != "sync")
    moved = replace(record, calls=calls, samples=samples)
    assert [finding.id for finding in diagnose(moved)] == ["host-code", "sync-stall"]


def test_a_test_of_a_tensor_is_not_advised_to_keep_a_running_sum():
    record = recorded("lines/norms_read_in_module_hooks")
    calls = tuple(replace(call, name="__bool__") for call in record.calls)
    first = diagnose(replace(record, calls=calls))[0]
    assert "decide on the GPU" in first.advice
    assert first.command is None


def test_cpu_work_that_hides_behind_kernels_is_no_fault():
    record = recorded("lines/healthy_numpy_and_hooks_behind_kernels")
    assert {sample.phase for sample in record.samples if sample.activity == "numpy"} >= {"forward", "backward"}
    assert [finding.id for finding in diagnose(record)] == ["gpu-bound"]


@pytest.mark.parametrize("name", ["clipping_and_update_by_hand", "healthy_small_steps_without_a_gpu"])
def test_clipping_and_updating_are_training_and_not_chores(name):
    record = recorded(f"lines/{name}")
    assert any("clip_grad_norm_" in (sample.callee or "") for sample in record.samples)
    assert "host-code" not in [finding.id for finding in diagnose(record)]


def test_the_calls_of_evaluation_are_not_held_against_training():
    record = recorded("lines/cache_emptied_every_step")
    calls = tuple(replace(call, stage="evaluation") for call in record.calls)
    context = Context(replace(record, calls=calls))
    assert context.calls("sync")
    assert not context.without_evaluation().calls("sync")


@pytest.mark.parametrize(
    ("activity", "callee", "advice"),
    [
        ("matplotlib", "matplotlib.figure.savefig", "Draw less often"),
        ("checkpoint", "torch.serialization.save", "Save less often"),
        ("", "_pickle.dump", "Save less often"),
        ("torch", "torchvision.utils.save_image", "Write pictures less often"),
        ("", "builtins.print", "Log less often"),
        ("torch", "torch.utils.tensorboard.writer.add_histogram", "Log less often"),
        ("", "gc.collect", "Remove this call"),
        ("", "numpy.random.mtrand.permutation", "Shuffle once"),
        ("", "time.sleep", "Take the pause out"),
        ("", "numpy.log", "Do this less often"),
    ],
)
def test_advice_follows_the_function_that_was_called(activity, callee, advice):
    line = Location("Cell 1", 1, "plot(save, log)")
    assert advice in advise_on_top_line([LineSample(line, "training", "other", activity, 1.0, callee=callee)])


@pytest.mark.parametrize(("callee", "advice"), [(None, "several in parallel"), ("builtins.print", "Log less often")])
def test_a_line_between_actions_is_advised_parallel_environments_unless_it_is_a_known_chore(callee, advice):
    sample = LineSample(Location("Cell 1", 1, "f(x)"), "training", "other", "", 1.0, callee=callee, in_acting=True)
    assert advice in advise_on_top_line([sample])
