"""The buttons for memory that grows: which edit is proposed, when none is, and the measured growth."""

from dataclasses import replace

import pytest

from nbgpudiag.diagnose.memory_forecast import Holder
from nbgpudiag.record.model import Location
from nbgpudiag.record.results import Finding
from nbgpudiag.record.vocabulary import FindingKind
from nbgpudiag.runtime.halt import Halt
from nbgpudiag.whatif import experiment, memory_offers, offers
from nbgpudiag.whatif.fitting import course
from nbgpudiag.whatif.growth_levels import Leak, rise_a_step

MB = 2**20


def blaming(run, text):
    name, source = list(run.start.cell.sources().items())[-1]
    number, line = next((number, line) for number, line in enumerate(source.split("\n"), 1) if text in line)
    finding = Finding(FindingKind.MEMORY_GROWTH, "", "", "", location=Location(name, number, line.strip()))
    return replace(run.report, findings=(finding,))


@pytest.mark.parametrize(
    ("each", "changes"),
    [
        ("total += loss * 2", {"edit": {"total += loss * 2": "total += (loss * 2).detach()"}}),
        ("total = total + loss", {"edit": {"total = total + loss": "total = total + loss.detach()"}}),
        ("kept.append(x)", {"ceiling": {"keeps": "kept.append(x)"}}),
        ("total += model(x).sum()\nif i == 99:\n    mean = total / 9\n    mean.backward()", None),
        ("kept.append(model(x).sum())\nif i == 99:\n    sum(kept).backward()", None),
        ("z = x", None),
    ],
)
def test_the_line_gets_an_edit_or_a_ceiling_unless_a_backward_pass_needs_it(notebook, each, changes):
    run = notebook.loop(each=each, before="total = 0.0\nkept = []")
    first = offers.offers(blaming(run, each.partition("\n")[0]), run.start)[0]
    assert first.primary
    assert first.changes == ({**changes, "measure": "memory"} if changes else {})
    assert bool(first.refusal) == (changes is None)


def test_a_slice_of_a_workers_batch_is_copied(notebook, monkeypatch):
    monkeypatch.setattr(memory_offers, "find_leak", lambda record: Leak(Holder.BATCHES, MB))
    run = notebook.loop(each="kept.append(x[0, :2])", before="kept = []")
    first = offers.offers(blaming(run, "append"), run.start)[0]
    assert first.changes["edit"] == {"kept.append(x[0, :2])": "kept.append(x[0, :2].clone())"}


def test_the_rise_leaves_out_warm_up_and_memory_that_is_freed_again():
    assert rise_a_step([0, 50, *(100 + 7 * step + 90 * (step % 2) for step in range(14))]) == 7
    assert rise_a_step([0, 50, *[100, 190] * 7]) == 0
    assert rise_a_step([1, 2, 3]) is None


def test_a_rerun_after_a_failure_goes_on_while_memory_rises(monkeypatch):
    monkeypatch.setattr(course, "RISE_S", 900)
    progress = course.Progress(course.Course(None, False, 0.0, least_samples=16, settled_bytes=5))
    with pytest.raises(Halt):
        for step in range(999):
            progress.levels.append(10 * min(step, 40))
            progress(training=True, samples=1)
    assert 40 < progress.steps < 100 and not progress.still_rises


def test_without_growth_or_a_failure_the_options_are_refused(notebook):
    run = notebook.loop()
    assert "no steady growth" in run.what_if(num_workers=0, measure="memory").reason
    assert "did not run out" in run.what_if(leftovers=False).reason
    with pytest.raises(ValueError, match="measure='memory'"):
        run.what_if(measure="size")


@pytest.mark.gpu
def test_growth_is_measured_on_both_sides(notebook, quick, monkeypatch):
    notebook.run("loader = DataLoader(data, batch_size=2)")
    run = notebook.loop(each="kept.append(torch.empty(2**18, device=DEVICE))", before="kept = []")
    monkeypatch.setattr(experiment, "find_leak", lambda record: Leak(Holder.GPU, MB))
    ceiling = run.what_if(ceiling={"keeps": "kept.append("}, measure="memory")
    assert (ceiling.verdict, ceiling.code) == ("grows-less", None)
    assert str(ceiling.growth) == "GPU memory grew 1 MB a step; now flat"
    smaller = run.what_if(edit={"2**18": "2**16"}, measure="memory")
    assert (smaller.growth.after_bytes, smaller.checked) == (MB // 4, True)
    assert run.what_if(edit={"2**18": "3 * 2**16"}, measure="memory").verdict == "grows"
    monkeypatch.setattr(experiment, "find_leak", lambda record: Leak(Holder.GPU, 9 * MB))
    assert run.what_if(edit={"2**18": "2**16"}, measure="memory").verdict == "undecided"
    assert len(notebook["kept"]) == 48
