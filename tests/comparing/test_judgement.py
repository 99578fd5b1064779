"""The verdicts of `compare`, on loops of known timing."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from made_up_steps import cell, make_run, noisy

import nbgpudiag
from nbgpudiag import Run, compare
from nbgpudiag.record.model import Compiling, LineSample, Loader, Machine, Steps, Storage, ThreadTime

EVEN = [0.01] * 300
FAST = [0.005] * 300


def with_pauses(times, at, pause_s):
    return [seconds + pause_s * (index in at) for index, seconds in enumerate(times)]


def test_noise_that_is_alike_in_neighbouring_steps_is_no_change_and_hides_no_gain():
    runs = [make_run(noisy(seed)) for seed in range(41)]
    unchanged = Counter(compare(one, other).verdict for one, other in pairwise(runs))
    gains = Counter(compare(runs[seed], make_run(noisy(100 + seed, step_s=0.01 / 1.15))).verdict for seed in range(20))
    assert unchanged["faster"] + unchanged["slower"] <= 2
    assert gains["faster"] >= 18


def test_swapping_the_runs_inverts_the_result():
    slow, fast = make_run(noisy(1), queued=0.1), make_run(noisy(2, step_s=0.005))
    there, back = compare(slow, fast), compare(fast, slow)
    assert (there.verdict, back.verdict) == ("faster", "slower")
    assert (there.low, there.speedup, there.high) == pytest.approx((1 / back.high, 1 / back.speedup, 1 / back.low))


def test_a_small_gain_is_believed_only_where_the_gpu_sets_the_pace():
    quicker = [0.0095] * 300
    assert compare(make_run(EVEN, gpu="A"), make_run(quicker, gpu="A")).verdict == "faster"
    assert compare(make_run(EVEN), make_run(quicker)).verdict == "no-difference"


def test_short_and_crowded_runs_have_wider_intervals():
    usual = compare(make_run(EVEN), make_run(EVEN))
    short = compare(make_run(EVEN[:12]), make_run(EVEN[:12]))
    crowded = compare(make_run(EVEN, queued=0.5), make_run(EVEN, queued=0.5))
    assert short.low < usual.low > crowded.low
    assert (usual.verdict, short.verdict, crowded.verdict) == ("no-difference", "undecided", "undecided")


def test_a_neighbour_that_has_left_is_no_gain():
    result = compare(make_run(EVEN, queued=0.5), make_run(FAST))
    assert result.verdict == "undecided"
    assert "other processes" in repr(result)
    assert result.differences.loc["Load: held up by other processes"].tolist() == ["50 %", "0 %"]


def on_core(times, speed, *, cpu_share=1.0, worker=False):
    seconds = sum(times)
    sample = LineSample(
        None, "training", "data", "python", seconds, cpu_share * seconds, worker=worker, cpu_speed=speed
    )
    return make_run(times, samples=(sample,))


@pytest.mark.parametrize("worker", [False, True])
def test_a_core_that_got_faster_is_no_gain(worker):
    result = compare(on_core(EVEN, 40, worker=worker), on_core(FAST, 80, worker=worker))
    assert result.verdict == "undecided"
    assert "the CPU's own speed" in repr(result)
    assert result.differences.loc["CPU's own speed"].tolist() == ["1.00×", "2.0×"]


def test_a_faster_core_hides_no_gain_of_a_loop_that_waits():
    assert compare(on_core(EVEN, 40, cpu_share=0.05), on_core(FAST, 80, cpu_share=0.05)).verdict == "faster"


def test_a_real_run_measures_its_core():
    model = torch.nn.Linear(64, 64)
    with nbgpudiag.profile(seconds=0.3) as session:
        while True:
            model(torch.ones(64, 64)).sum().backward()
    speeds = [sample.cpu_speed for sample in session.run.record.samples if sample.cpu_s]
    assert speeds
    assert all(0 < speed <= 1000 for speed in speeds)


def test_samples_are_compared_where_batches_differ():
    result = compare(make_run(EVEN), make_run([0.02] * 75, batch=128, data=0.1))
    assert result.speedup == pytest.approx(2)
    assert result.differences.loc["Batch size"].tolist() == ["32", "128"]
    assert result.phases["before_s"].sum() == pytest.approx(0.01 / 32)
    assert "a sample" in repr(result)


def test_steps_are_compared_where_samples_were_not_counted():
    result = compare(make_run(EVEN, batch=None), make_run(FAST))
    assert (result.speedup, result.phases.attrs["unit"]) == (pytest.approx(2), "step")
    assert "not counted" in result.reason


@pytest.mark.parametrize("at", [(99, 199, 299), (100, 200), (7, 87, 167, 247)])
def test_removing_pauses_that_came_on_a_schedule_is_a_gain(at):
    result = compare(make_run(with_pauses(EVEN, at, 0.6 / len(at))), make_run(EVEN))
    assert (result.verdict, result.speedup) == ("faster", pytest.approx(1.2, 0.01))


@pytest.mark.parametrize("at", [(130,), (130, 210), (20, 130, 170)])
def test_the_absence_of_chance_pauses_is_no_gain(at):
    assert compare(make_run(with_pauses(EVEN, at, 0.6 / len(at))), make_run(EVEN)).verdict == "undecided"


@pytest.mark.parametrize(("evaluate", "steps_after"), [((100, 30), 300), ((300, 90), 300), ((100, 30), 600)])
def test_removing_evaluation_is_a_gain(evaluate, steps_after):
    result = compare(make_run(EVEN, evaluate=evaluate), make_run([0.01] * steps_after))
    assert (result.verdict, result.speedup) == ("faster", pytest.approx(1.3, 0.01))
    assert "evaluation fell from 3 ms to 0 s a step" in repr(result)


def test_stopping_before_the_first_evaluation_is_no_gain():
    result = compare(make_run(EVEN * 2, evaluate=(200, 100)), make_run(EVEN[:150], outcome="stopped"))
    assert result.verdict == "no-difference"
    assert "Evaluation is left out" in result.reason


def test_stopping_before_the_first_checkpoint_is_no_gain():
    result = compare(make_run(with_pauses(EVEN * 2, (199, 399, 599), 1)), make_run(EVEN[:150], outcome="stopped"))
    assert result.verdict == "undecided"
    assert "pauses that the shorter run missed" in repr(result)


def test_more_epochs_before_one_last_evaluation_are_no_gain():
    before = make_run(EVEN, evaluate=(300, 200), after_s=2)
    assert compare(before, make_run(EVEN * 3, evaluate=(900, 200), after_s=2)).verdict == "no-difference"


def test_work_after_the_loop_counts_unless_a_cache_explains_it():
    before = make_run(EVEN, after_s=3, cell=cell("abc"))
    imports = (LineSample(None, "outside", "other", "import", 3.0, mean_time_s=4.5),)
    assert compare(before, make_run(EVEN, cell=cell("ab"))).verdict == "faster"
    assert compare(before, make_run(EVEN, cell=cell("abc"))).verdict == "undecided"
    assert compare(make_run(EVEN, after_s=3, samples=imports), make_run(EVEN)).verdict == "no-difference"


def test_an_end_to_recompiling_is_a_gain():
    assert compare(make_run(EVEN, compiling=Compiling(recompile_s=9)), make_run(EVEN)).verdict == "faster"


def test_set_up_is_listed_but_not_counted():
    result = compare(make_run(EVEN, set_up_s=20), make_run(EVEN))
    assert result.verdict == "no-difference"
    assert result.differences.index.tolist() == ["Set-up and warm-up, not counted"]
    assert "set-up went from 20 s to 20 ms" in repr(result)


def reading(wait_s, mount="/data", workers=0, epochs=1):
    """A loop that computes for 5 ms a step, and whose files take `wait_s` a batch."""
    step_s = 0.005 + wait_s / max(1, workers)
    effort = ThreadTime(300 * wait_s, batches=300)
    loader = Loader("Files", 32, workers, length=300 // epochs, training=True, batches=300, effort=effort)
    storage = Storage(f"{mount}/images", mount, "ext4", remote=False)
    return make_run([step_s] * 300, data=1 - 0.005 / step_s, loaders=(loader,), storage=storage)


def test_files_that_come_sooner_may_be_the_caches_doing():
    result = compare(reading(0.02), reading(0.001))
    assert result.verdict == "undecided"
    assert "warm file cache" in repr(result)
    assert result.differences.loc["File cache: a step's wait for files"].tolist() == ["20 ms", "1 ms"]


def test_a_cache_that_explains_most_of_an_unchanged_cells_gain_may_explain_all():
    cold = Run(replace(reading(0.06).record, cell=cell("abc")))
    assert compare(cold, make_run([0.003] * 300, cell=cell("abc"))).verdict == "undecided"
    assert compare(cold, make_run([0.003] * 300, cell=cell("abd"))).verdict == "faster"


def test_the_cache_does_not_explain_workers_another_drive_or_later_epochs():
    assert compare(reading(0.02), reading(0.02, workers=4)).verdict == "faster"
    assert compare(reading(0.02), reading(0.001, mount="/scratch")).verdict == "faster"
    assert compare(reading(0.02, epochs=3), reading(0.001, epochs=3)).verdict == "faster"


def test_the_profilers_cost_is_no_gain():
    result = compare(make_run(EVEN, from_trace=True), make_run([0.007] * 300))
    assert result.verdict == "undecided"
    assert "profiler" in result.reason


def test_the_card_and_the_versions_are_listed():
    before = make_run(EVEN, gpu="V100", machine=Machine(versions={"PyTorch": "2.3", "CUDA": "12"}))
    after = make_run(FAST, gpu="H100", machine=Machine(versions={"PyTorch": "2.8"}))
    assert compare(before, after).differences.T.to_dict("list") == {"GPU": ["V100", "H100"], "PyTorch": ["2.3", "2.8"]}


def test_a_run_saved_without_its_steps_is_judged_by_its_spans():
    before = make_run(noisy(1), steps=Steps())
    assert compare(before, make_run(noisy(2, step_s=0.005))).verdict == "faster"


def test_runs_that_cannot_be_compared_say_why():
    good = make_run(EVEN)
    spans = tuple(replace(span, stage="evaluation") if span.steps else span for span in good.record.spans)
    reasons = {
        "later run failed with 2 steps": make_run(EVEN[:4], outcome="failed"),
        "later run ended with 0 steps": make_run([]),
        "later one only evaluates": Run(replace(good.record, spans=spans)),
    }
    for reason, other in reasons.items():
        result = compare(good, other)
        assert (result.verdict, result.speedup, result.low, len(result.phases)) == ("refused", None, None, 0)
        for shown in (result.reason, str(result), repr(result), result.to_html(), result.to_markdown()):
            assert reason in shown


def test_what_is_neither_a_run_nor_a_path_is_a_type_error():
    with pytest.raises(TypeError, match="after must be a Run or the path"):
        compare(make_run(EVEN), 3)
