"""The gains on the buttons, and their order. How true the gains are is for benchmarks/first_buttons.py."""

from dataclasses import replace

import pytest
from made_up_runs import COMPUTING, HEALTHY, WAITING, recorded

from benchmarks.first_buttons import Result, summarize, with_edits
from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.diagnose.sizing import most_workers
from nbgpudiag.record.kernels import Kernel, Kernels
from nbgpudiag.record.model import (
    Call,
    Compiling,
    LineSample,
    Location,
    Machine,
    Model,
    PythonLoop,
    Record,
    Storage,
    ThreadTime,
)
from nbgpudiag.record.results import Edit, Report
from nbgpudiag.whatif import offers
from nbgpudiag.whatif.changes import predict, prediction

LINE = Location("Cell 2", 3, "work()")
LARGER = {"batch_size": 128}
LAUNCHING = recorded({"backward": 0.002})
UPDATING = recorded({"backward": 0.05, "optimizer": 0.05}, {"backward": 0.05, "optimizer": 0.05})


def on_line(phase, step_s, activity="", **more):
    return LineSample(LINE, "training", phase, activity, 100 * step_s, **more)


def looping(follows_batch):
    loop = PythonLoop(LINE, (LINE,), 32, 400, gpu_operations=400, follows_batch=follows_batch)
    record = recorded({"forward": 0.02, "backward": 0.001})
    return replace(record, python_loops=(loop,), samples=(on_line("forward", 0.02),))


def reading_back(calls_a_step):
    record = recorded({"backward": 0.001, "sync": 0.004, "other": 0.005})
    call = Call(LINE, "sync", "item", 100 * calls_a_step, host_s=0.4, blocked_s=0.0)
    return replace(record, calls=(call,), samples=(on_line("sync", 0.004), on_line("other", 0.005)))


def copying(pageable_bytes, kernels_s, **loader):
    record = recorded({"transfer": 0.01, "backward": kernels_s}, {"backward": kernels_s}, batch_bytes=2**25, **loader)
    call = Call(LINE, "transfer", "to", 100, 1.0, 0.0, 100 * 2**25, 100 * pageable_bytes)
    return replace(record, calls=(call,))


def restarting(**loader):
    settings = {"num_workers": 2, "passes": 20, "length": 5, "restart_s": 1.9, "effort": ThreadTime(0.1, 0.1, 0.0, 100)}
    return recorded({"data": 0.02, "backward": 0.01}, {"backward": 0.01}, **settings, **loader)


def traced(single_share):
    kernels = Kernels(1.0, 10, by_name=(Kernel("all", None, 10, 1.0, 0.1),), single_s=single_share)
    return replace(HEALTHY, kernels=kernels)


TAKING_TURNS = replace(
    recorded({"data": 0.02, "backward": 0.02}, {"backward": 0.02}, wait_s=2.0),
    calls=(Call(LINE, "sync", "item", 100, host_s=1.8, blocked_s=1.8),),
)
SENT_THROUGH_WORKERS = recorded(
    {"data": 0.005, "backward": 0.002},
    effort=ThreadTime(0.15, 0.15, 0.0, 100),
    num_workers=1,
    in_memory=True,
    batch_tensors=8,
)
IN_MEMORY = recorded({"data": 0.0003, "backward": 0.001}, in_memory=True, batch_tensors=8)
ON_A_DRIVE = replace(
    WAITING,
    storage=Storage("/data", "/data", "NFS", remote=True, files_per_batch=32),
    samples=(on_line("data", 0.079, "read", loading=True), on_line("data", 0.001, "collate", loading=True)),
)
SHARING_ONE_CORE = replace(
    recorded({"data": 0.02, "backward": 0.01}, effort=ThreadTime(17.0, 2.8, 14.2, 100), num_workers=6),
    machine=Machine(cores=1, queued_s=1.5),
    samples=(on_line("backward", 0.01, cpu_s=0.2),),
)
SLOW_LINE = replace(recorded({"backward": 0.002, "other": 0.02}), samples=(on_line("other", 0.02, "numpy"),))
RECOMPILING = replace(LAUNCHING, wall_s=9.0, compiling=Compiling(8.0, 1, 50, 8, 7.0, "shape", called_at=LINE))

GAINS = {
    "workers share the computing": (COMPUTING, {"num_workers": 4}, 4),
    "but only on the cores there are": (replace(COMPUTING, machine=Machine(cores=2)), {"num_workers": 4}, 2),
    "workers that wait need no cores": (WAITING, {"num_workers": 8}, 8),
    "workers end the turns that a sync imposes": (TAKING_TURNS, {"num_workers": 2}, 2),
    "workers cost more than small rows": (IN_MEMORY, {"num_workers": 2}, 0.25),
    "so dropping them gains": (SENT_THROUGH_WORKERS, {"num_workers": 0}, 6),
    "persistent workers": (restarting(), {"persistent_workers": True}, 3),
    "but not in a new loader each epoch": (restarting(objects=20), {"persistent_workers": True}, 1),
    "local files": (ON_A_DRIVE, {"local_data": True}, 22),
    "no loading leaves a warm step": (COMPUTING, {"cached_batch": True}, 82),
    "loading grows with the batch": (COMPUTING, LARGER, 1),
    "also where workers keep the loop off its core": (SHARING_ONE_CORE, LARGER, 1),
    "launching does not": (LAUNCHING, LARGER, 4),
    "nor do the optimizer's kernels": (UPDATING, LARGER, 1.6),
    "nor does a loop over time steps": (looping(follows_batch=False), LARGER, 4),
    "a sync for each sample does": (reading_back(32), LARGER, 1.1),
    "pinning hides behind kernels": (copying(2**25, 0.01), {"pin_memory": True}, 1.4),
    "a batch that is not copied as it came": (copying(2**25, 0.01, pin_memory=True), {"pin_memory": True}, 1),
    "a busy GPU": (HEALTHY, {"num_workers": 4, "pin_memory": True, "batch_size": 64}, 1),
    "half precision, for an idle GPU": (COMPUTING, {"amp": True}, 1),
    "for traced matrix products": (traced(1.0), {"amp": True}, 2.5),
    "for other traced kernels": (traced(0.1), {"amp": True}, 1.06),
}
UNKNOWN = {
    "variables": (HEALTHY, {"variables": {"A": 1}}),
    "no steps": (Record(1.0), {"num_workers": 2}),
    "the cores that other jobs leave": (replace(COMPUTING, machine=Machine(cores=8, queued_s=4.0)), {"num_workers": 4}),
    "the share of matrix work": (HEALTHY, {"amp": True}),
    "whether TF32 is in use": (traced(1.0), {"tf32": True}),
    "whether a line grows with the batch": (SLOW_LINE, LARGER),
    "how much the loop queues behind its workers": (SHARING_ONE_CORE, {"cached_batch": True}),
    "whether a loop does": (looping(follows_batch=None), LARGER),
    "the shapes that a larger batch compiles": (RECOMPILING, LARGER),
    "the host's speed of pinning": (copying(2**25, 0.0001), {"pin_memory": True}),
}


@pytest.mark.parametrize(("record", "changes", "gain"), GAINS.values(), ids=GAINS)
def test_predictions(record, changes, gain):
    assert predict(record, changes) == pytest.approx(gain, rel=0.15)


@pytest.mark.parametrize(("record", "changes"), UNKNOWN.values(), ids=UNKNOWN)
def test_what_the_record_cannot_say_is_not_predicted(record, changes):
    assert predict(record, changes) is None


def test_a_loop_over_samples_or_pairs_gains_nothing_from_a_larger_batch():
    expected = prediction(looping(follows_batch=True), LARGER)
    assert expected.worst < 0.3
    assert expected.best < 1.1


def test_workers_gain_little_where_each_epoch_is_started_twice():
    def gain(passes):
        record = recorded({"data": 0.2, "backward": 0.002}, cores=2, passes=passes, length=4)
        return predict(record, {"num_workers": 2})

    assert gain(25) > 1.5
    assert gain(50) < 1.15


def buttons(record):
    return offers.offers(Report(record, tuple(diagnose(record))), None)


UP_FRONT = {
    "slow loading": (COMPUTING, ["More workers"]),
    "slow storage": (ON_A_DRIVE, ["Local data", "More workers"]),
    "needless workers": (SENT_THROUGH_WORKERS, ["No workers", "Larger batch"]),
    "pageable copies": (copying(2**25, 0.01), ["Pinned memory"]),
    "pinned already": (copying(2**25, 0.01, pin_memory=True), []),
    "launch-bound": (LAUNCHING, ["Larger batch"]),
    "and tiny": (replace(LAUNCHING, model=Model("cuda:0", 1000)), ["Larger batch", "On the CPU"]),
    "a loop over time steps": (looping(follows_batch=False), ["Larger batch"]),
    "a loop over samples": (looping(follows_batch=True), []),
    "a slow line": (SLOW_LINE, []),
    "healthy": (HEALTHY, ["Mixed precision"]),
}


@pytest.mark.parametrize(("record", "names"), UP_FRONT.values(), ids=UP_FRONT)
def test_the_first_buttons_answer_the_findings_and_the_largest_gain_leads(record, names):
    shown = buttons(record)
    assert [offer.name for offer in shown if offer.primary] == names
    assert [offer.name for offer in shown[: len(names)]] == names


def test_workers_gain_no_more_than_the_cores_where_a_librarys_threads_compute():
    decompressing = on_line("data", 0.08, "read in threads", loading=True)
    record = replace(WAITING, samples=(decompressing,))
    assert most_workers(record) == 2 < most_workers(WAITING)
    assert predict(record, {"num_workers": 10}) < 2 < predict(WAITING, {"num_workers": 10})


def test_what_is_on_already_is_disabled(monkeypatch):
    monkeypatch.setattr(offers, "refusal", lambda *_: None)
    monkeypatch.setattr(offers, "sandbox_cautions", lambda *_: [])
    monkeypatch.setattr(offers.time_limit, "for_what_if", lambda *_: 25.0)
    record = recorded({"backward": 0.1}, {"backward": 0.1}, pin_memory=True)
    record = replace(record, model=replace(record.model, autocast=True))
    shown = offers.offers(Report(record, ()), start=object())
    assert [offer.name for offer in shown if offer.refusal] == ["Pinned memory", "Mixed precision", "TF32"]


def test_the_benchmark_pastes_an_edit_into_its_own_cell():
    text = "# %% expect\ndict()\n# %% setup\nsize = 1\n# %% train\nsize = 1\n"
    edit = Edit(Location("Cell 2", 2, "size = 1"), "size = 1", "size = 2")
    assert with_edits(text, [edit]) == "# %% expect\ndict()\n# %% setup\nsize = 1\n# %% train\nsize = 2\n"


@pytest.mark.parametrize(
    ("figures", "passes"),
    [
        ({"predicted": 2.1, "measured": 2.0, "pasted": 1.9}, True),
        ({"predicted": 1.3, "measured": 1.0}, False),
        ({"predicted": 2.0, "measured": 2.0, "pasted": 1.0}, False),
        ({"broken": True}, False),
    ],
)
def test_the_benchmark_fails_on_any_broken_promise(figures, passes):
    kept = Result("kept", button="More workers", click_s=9.0, predicted=2.0, measured=2.0)
    assert summarize([kept, kept, Result("other", button="More workers", click_s=9.0, **figures)]) == passes
