"""A report's figures agree with each other, for every recording and for seeded variations of it."""

import math
import random
import re
from dataclasses import replace
from functools import cache
from html import unescape
from pathlib import Path
from types import SimpleNamespace

import pytest

import nbgpudiag
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.present import html, markdown, text, what_ifs
from nbgpudiag.present.sections import build_sections
from nbgpudiag.record import units
from nbgpudiag.record.comparison import RunChange, Side
from nbgpudiag.record.model import Failure, Location, Record, Span
from nbgpudiag.record.results import Experiment, Finding, Report
from nbgpudiag.record.vocabulary import HEALTHY_KINDS, INCONCLUSIVE_KINDS
from nbgpudiag.whatif import experiment, offers
from nbgpudiag.whatif.whole_loop import loop_speedup, with_evaluation

RECORDINGS = Path(__file__).parents[1] / "diagnose" / "recordings"
FOLDERS = (RECORDINGS, RECORDINGS / "crowded", RECORDINGS / "lines")
PATHS = [path for folder in FOLDERS for path in sorted(folder.glob("*.json"))] + sorted(RECORDINGS.glob("jobs/*"))
ERROR = "ValueError: row 7 has no label"
# The buttons that answer several findings, with the words by which a verdict advises each.
ADVISED = {
    "More workers": r"[Ll]oad with \d+ workers",
    "No workers": "no workers|num_workers=0",
    "Larger batch": "Use a larger batch",
    "No loading": "it is never a fix",
}
FIGURE = r"(\d[\d,]*(?:\.\d+)?)"


def fail(record, chance):
    if record.failure:
        return record
    failure = Failure("ValueError", "row 7 has no label", location=Location("Cell 1", 7, "check(row)"))
    return replace(record, outcome="failed", error=ERROR, failure=failure)


def fail_early(record, chance):
    steps = chance.randrange(3)
    spans = (Span("warm-up" if steps else "outside", 0.0, record.wall_s, steps, steps),)
    return fail(replace(record, spans=spans, samples=(), calls=(), ranks=()), chance)


def stop(record, chance):
    return record if record.failure else replace(record, outcome="stopped", error="You pressed Stop")


def idle_afterwards(record, chance):
    """The loop becomes the lesser part of the run."""
    factor = chance.uniform(2.5, 20)
    idle = Span("outside", record.wall_s, (factor - 1) * record.wall_s)
    utilization = record.gpu_utilization and record.gpu_utilization / factor
    return replace(record, wall_s=factor * record.wall_s, spans=(*record.spans, idle), gpu_utilization=utilization)


def misread(record, chance):
    """NVML has missed some of the GPU's work, and the panel has cost more than a short run took."""
    utilization = record.gpu_utilization and record.gpu_utilization * chance.random()
    return replace(record, gpu_utilization=utilization, overhead_s=chance.uniform(0.5, 2) * record.wall_s)


@cache
def reports_of(path):
    record = nbgpudiag.load(path).record
    chance = random.Random(path.name)
    records = [record, *(vary(record, chance) for vary in (fail, fail_early, stop, idle_afterwards, misread))]
    return [nbgpudiag.Run(one).report for one in records]


def without_tags(markup):
    return unescape(re.sub(r"<[^>]*>", "", str(markup)))


def forms_of(report):
    """What a reader sees as text, as Markdown, and in the parts that the panel and the static view share."""
    macros = html.load_macros()
    parts = (
        macros.verdict(report),
        macros.headline_figures(report.record),
        macros.phase_breakdown(report.record),
        macros.results(report.experiments),
        macros.details(report, build_sections(report)),
    )
    forms = (text.render(report), unescape(markdown.render(report)), without_tags(" ".join(parts)))
    return [" ".join(form.split()) for form in forms]


def value(figure):
    return float(figure.replace(",", ""))


@pytest.fixture(params=PATHS, ids=lambda path: str(path.relative_to(RECORDINGS).with_suffix("")))
def reports(request, monkeypatch):
    monkeypatch.setattr(units, "MAX_SHARE", math.inf)  # so that the cap hides no fault
    return reports_of(request.param)


def test_every_form_has_true_shares_and_leads_with_any_error(reports):
    for report in reports:
        for shown in forms_of(report):
            assert max(map(value, re.findall(rf"{FIGURE} %", shown)), default=0) <= 100
            assert "% of the time" not in shown
            assert shown.count("the machine is crowded") <= 1
            assert re.search("GPU busy(?! ?(over|share of) the whole run|whole run)", shown) is None
            if report.record.error == ERROR:
                assert shown.count(ERROR) == 1
                assert not re.search(r"%|\bloop\b", shown.partition(ERROR)[0])
                assert "Let it run" not in shown


def test_a_failed_run_keeps_what_its_steps_showed(reports):
    recorded, failed, *_ = reports
    if not recorded.record.failure:
        judged = [finding.id for finding in recorded.findings if finding.id not in INCONCLUSIVE_KINDS]
        assert [finding.id for finding in failed.findings] == ["error", *judged]


def test_a_share_of_a_short_loop_comes_with_the_loops_length(reports):
    for report in reports:
        verdict = report.findings[0]
        loop_s = Context(report.record).loop.seconds
        is_of_loop = re.search("% of (the loop|its time|each step)", verdict.title) and verdict.id != "recompiling"
        if is_of_loop and loop_s < report.record.wall_s / 2:
            assert (
                f"only {units.duration(loop_s)} of the run's {units.duration(report.record.wall_s)}" in verdict.evidence
            )


def test_a_findings_busy_share_fits_the_headline_figure(reports):
    for report in reports:
        record = report.record
        loop_share = Context(record).loop.seconds / record.wall_s
        sentences = " ".join(f"{finding.title} {finding.evidence}" for finding in report.findings)
        for figure in re.findall(rf"busy (?:only |for )?{FIGURE} %", sentences):
            outside_loop = record.gpu_utilization - value(figure) / 100 * loop_share
            assert -0.005 <= outside_loop <= 1 - loop_share + 0.005


def offers_of(report):
    """The offers as they are for a cell that can be rerun."""
    buttons = [offers._candidate(change, button, report) for change in offers.ALL if (button := change.offer(report))]
    return [
        offers.Offer(one.button.name, {one.change.key: one.button.value}, predicted=one.gain, primary=True)
        for one in sorted(buttons, key=offers._place)
        if one.finding is not None and not one.button.useless
    ]


def test_a_highlighted_button_goes_with_the_verdict(reports):
    for report in reports:
        verdict = report.findings[0]
        shown = offers_of(report)
        assert all(map(what_ifs.describe_offer, shown))
        if highlighted := offers.recommend(report, shown):
            assert report.record.outcome != "failed" and verdict.id not in HEALTHY_KINDS
            assert highlighted in offers_of(replace(report, findings=(verdict,)))
            assert highlighted.predicted >= 1.15
            assert re.search(ADVISED.get(highlighted.name, ""), verdict.advice)
            slower = replace(report, experiments=(Experiment(highlighted.changes, "slower", 0.5),))
            assert offers.recommend(slower, shown) is None


def test_the_fix_of_the_verdict_is_highlighted():
    report, *_ = reports_of(RECORDINGS / "galaxies_on_network_drive.json")
    assert offers.recommend(report, offers_of(report)).name in ("More workers", "Local data")


def noisy_experiment(chance):
    """What the comparison makes of rounds with noise, outliers, and perhaps evaluation."""
    record = Record(1.0, spans=(Span("training", 0.0, 1.0, 2, 2),))
    speed = 10 ** chance.uniform(-1, 5)
    gain = chance.choice([1, 1.05, 1.1, math.exp(chance.gauss(0, 1.5))])
    noise = chance.choice([0.01, 0.05, 0.3, 1.5])

    def trial(throughput):
        spread = noise * chance.choice([1, 1, 1, 5])
        return SimpleNamespace(record=record, throughput=throughput * math.exp(chance.gauss(0, spread)), error=noise)

    rounds = [experiment.Round(trial(speed), trial(gain * speed)) for _ in range(chance.randint(1, 12))]
    result = experiment._estimate(rounds)
    before, after = experiment._arms(SimpleNamespace(epoch_samples=1000, counts_samples=True), rounds)
    figures = [result.speedup, result.low, result.high]
    if share := chance.choice([0, 0, chance.random()]):
        before, after = with_evaluation(before, after, share)
        figures = [loop_speedup(figure, share) for figure in figures]
    return Experiment({}, result.verdict, *figures, label="Tried", before=before, after=after)


def check_speedup(shown, *, has_speeds):
    """Return whether there is a figure. It is the ratio of the speeds, and lies in an interval that says something."""
    found = re.search(rf"{FIGURE}× \({FIGURE}–{FIGURE}\)", shown)
    if not found:
        assert re.search(rf"too uncertain for a figure|at (least|most) {FIGURE}×", shown)
        return False
    speedup, low, high = map(value, found.groups())
    assert 0 < low <= speedup <= high <= 4.6 * low  # four times, and rounding
    if has_speeds:
        before, after = map(value, re.search(rf"{FIGURE} → {FIGURE} samples/s", shown).groups())
        last_digit = 10 ** -len(found[1].partition(".")[2])
        assert abs(after / before - speedup) <= last_digit / 2 + 0.01 * speedup
    return True


@pytest.mark.parametrize("seed", range(10))
def test_a_speedup_is_the_ratio_of_the_speeds_beside_it(seed):
    chance = random.Random(seed)
    has_figure = set()
    for _ in range(20):
        tried = noisy_experiment(chance)
        as_text, as_markdown, as_html = forms_of(Report(Record(1.0), (Finding("gpu-bound", "", "", ""),), (tried,)))
        has_figure.add(check_speedup(as_text, has_speeds=True))
        check_speedup(as_html, has_speeds=True)
        check_speedup(as_markdown, has_speeds=False)
        assert tried.before.epoch_s / tried.after.epoch_s == pytest.approx(tried.speedup)

        sides = [Side({"data": sum(arm.phases.values())}) for arm in (tried.before, tried.after)]
        change = RunChange(tried.verdict, tried.speedup, tried.low, tried.high, "sample", *sides)
        check_speedup(" ".join(text.render_comparison(change).split()), has_speeds=True)
    assert has_figure == {True, False}


def test_speeds_that_an_earlier_version_saved_are_left_out_if_they_disagree():
    saved = Experiment({}, "faster", 1.11, 1.05, 1.17, before=experiment.Arm(191), after=experiment.Arm(190))
    assert text.render_experiment(saved) == "What if\n  no change:  1.11× (1.05–1.17)"


@pytest.mark.parametrize("outcome", ["stopped", "interrupted"])
def test_a_run_that_was_ended_before_its_loop_is_not_said_to_have_none(outcome):
    [verdict] = diagnose(Record(1.0, outcome))
    assert verdict.title == f"The run was {outcome} before its first step"


def test_a_speed_of_the_first_steps_is_not_said_to_be_after_the_warm_up():
    report, *_ = reports_of(RECORDINGS / "two_steps.json")
    assert "during the warm-up" in forms_of(report)[-1]
