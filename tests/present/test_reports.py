"""The text, Markdown and HTML forms of a report, and the data of its charts."""

import base64
import json
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import sample_reports
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

from nbgpudiag.present import charts, html, markdown, phases, summary, text, what_ifs
from nbgpudiag.present.sections import build_sections
from nbgpudiag.record.model import Gpu, LineSample, Location, Record, Span
from nbgpudiag.record.results import Experiment, Offer

MARKUP = '</code></pre><img src=x onerror="f()"> <script>f()</script> {{ 7 * 7 }} **b** [a](b) _i_ ```'


def visible_text(page):
    soup = BeautifulSoup(page, "html.parser")
    for style in soup("style"):
        style.decompose()
    return " ".join(soup.get_text().split())


FORMS = {"text": text.render, "markdown": markdown.render, "html": lambda report: visible_text(html.page(report))}
every_form = pytest.mark.parametrize("show", FORMS.values(), ids=FORMS)


@every_form
def test_each_form_has_the_verdict_the_figures_and_the_what_ifs(show):
    shown = show(sample_reports.report(word="files"))
    assert shown.index("The GPU waits for files") < shown.index("25 % GPU busy")
    for fact in "Cell 4, line 12", "Move files.", "3 GB GPU memory", "320 samples/s", "70 ms", "5.2× (4.9–5.5)":
        assert fact in shown


def test_backticks_set_code_and_a_stray_one_stays():
    sentence = "Run `del old, older`, see `%gpudiag --memory`, and mind a ` or a ``` here."
    noted = sample_reports.report(sample_reports.record(notes=(sentence,)))
    tried = replace(sample_reports.report(), experiments=(Experiment({}, "fits", reason=sentence),))
    for page in html.page(noted), html.page(tried), MarkdownIt().render(markdown.render(noted)):
        assert "Run <code>del old, older</code>, see <code>%gpudiag --memory</code>, and mind a ` or a ``` here" in page


@every_form
@pytest.mark.parametrize(
    ("changes", "said", "unsaid"),
    [
        ({"gpu_utilization": None}, "n/a GPU busy", "0 % GPU"),
        ({"utilization_estimated": True}, "≈ 25 % GPU busy", "idle:"),
        ({"cards": 0}, "1.5 of 8 CPU cores busy", "GPU busy"),
        ({"cards": 0}, "no GPU", "GPU memory"),
        ({"cards": 4}, "GPUs 1, 2 and 3 sit idle", "no GPU"),
        ({"outcome": "stopped", "error": "You pressed Stop"}, "later statements did not run", "Finished"),
        ({"outcome": "failed", "error": "ValueError: no"}, "ValueError: no.", "Finished"),
        ({"notes": ("NVML hung.",)}, "Note: NVML hung.", "Failed"),
    ],
)
def test_each_form_says_what_is_special(show, changes, said, unsaid):
    shown = " ".join(show(sample_reports.report(sample_reports.record(**changes))).split())
    assert said in shown and unsaid not in shown


@every_form
def test_a_step_that_failed_gives_no_speed(show):
    record = sample_reports.record(outcome="failed", spans=(Span("warm-up", 0, 1.0, 1, 32),))
    shown = show(sample_reports.report(record))
    assert "n/a samples/s" in shown and "n/a a step" in shown


@every_form
def test_a_record_with_nothing_in_it_can_be_shown(show):
    assert "n/a samples/s" in show(sample_reports.report(Record(0.0)))


@pytest.mark.parametrize(
    ("verdict", "figures", "expected"),
    [
        ("faster", (5.23, 4.91, 5.52), "5.2× (4.9–5.5)"),
        ("faster", (1.071, 1.04, 1.1), "1.07× (1.04–1.10)"),
        ("faster", (31.4, 29.0, 33.3), "31× (29–33)"),
        ("slower", (0.8, 0.75, 0.85), "slower, 0.80× (0.75–0.85)"),
        ("no-difference", (1.0, 0.97, 1.03), "no measurable difference, 1.00× (0.97–1.03)"),
        ("no-difference", (3.4, 0.9, 12.5), "undecided, too uncertain for a figure"),
        ("undecided", (1.59, 0.87, 2.9), "undecided, 1.6× (0.9–2.9)"),
        ("undecided", (1.29, 0.01, 191.17), "undecided, too uncertain for a figure"),
        ("faster", (12.0, 1.3, 110.0), "at least 1.30×"),
        ("slower", (0.2, 0.05, 0.8), "slower, at most 0.80×"),
        ("slower", (0.004, 0.0031, 0.0052), "slower, 0.004× (0.0031–0.0052)"),
        ("undecided", (), "undecided"),
        ("refused", (), "refused"),
        ("failed", (), "failed"),
    ],
)
def test_an_outcome_gives_the_verdict_the_speedup_and_its_interval(verdict, figures, expected):
    assert what_ifs.describe_outcome(Experiment({}, verdict, *figures)) == expected


@pytest.mark.parametrize(
    ("gain", "expected"), [(None, "0 → 6"), (5, "0 → 6, about 5×"), (1, "0 → 6, no gain expected")]
)
def test_an_offer_gives_its_prediction(gain, expected):
    assert what_ifs.describe_offer(Offer("More workers", {}, "0 → 6", gain)) == expected


def with_markup():
    cards = (Gpu(0, MARKUP, sample_reports.GB, in_use=True),)
    record = replace(sample_reports.record(word=MARKUP, outcome="failed", error=MARKUP, notes=(MARKUP,)), cards=cards)
    return sample_reports.report(record, MARKUP)


def test_markup_stays_text_in_html():
    def tags(report):
        return [tag.name for tag in BeautifulSoup(html.page(report), "html.parser")(True)]

    plain = sample_reports.report(sample_reports.record(word="x", outcome="failed", error="x", notes=("x",)), "x")
    assert tags(with_markup()) == tags(plain)
    assert visible_text(html.page(with_markup())).count(MARKUP) > 10


def test_markup_stays_text_in_markdown():
    page = BeautifulSoup(MarkdownIt("commonmark").enable("table").render(markdown.render(with_markup())), "html.parser")
    assert not page(["img", "script", "a", "em"]) and len(page("strong")) == 1
    assert page.strong.text == f"The GPU waits for {MARKUP}" and page.pre.text.strip() == MARKUP


@every_form
def test_undecodable_names_can_be_written_out(show):
    assert b"caf?" in show(sample_reports.report(word="caf\udce9")).encode()


def test_text_holds_no_terminal_commands():
    assert "\x1b" not in text.render(sample_reports.report(word="\x1b[2J"))


def test_the_page_is_self_contained_and_its_pictures_are_well_formed():
    page = BeautifulSoup(html.page(sample_reports.report()), "html.parser")
    assert not page("script") and all(tag["href"].startswith("data:") for tag in page(href=True))
    pictures = [ElementTree.fromstring(base64.b64decode(img["src"].partition(",")[2])) for img in page("img")]
    assert len(pictures) == 2 and phases.COLOURS["data"] in {shape.get("fill") for shape in pictures[1].iter()}


@pytest.mark.parametrize("word", ["files", "<" * 100_000, "图" * 100_000], ids=["short", "markup", "wide"])
def test_a_saved_report_stays_under_100_kb(word):
    record = sample_reports.record(seconds=2000, cards=8, word=word, notes=(word,) * 50)
    lines = [LineSample(Location(f"Cell {n % 9}", n, word), "training", "other", "", 1.0) for n in range(500)]
    record = replace(record, samples=tuple(lines), cards=tuple(replace(card, in_use=True) for card in record.cards))
    report = sample_reports.report(record, word, experiments=200)
    bundle = html.bundle(report, build_sections(report), "panel-id")
    saved = json.dumps({kind: form.splitlines(True) for kind, form in bundle.items()}, indent=7, ensure_ascii=False)
    assert len(saved.encode()) < 100_000
    assert all("5.2× (4.9–5.5)" in form for form in bundle.values())


def test_each_gpu_in_use_has_a_chart():
    record = sample_reports.record(cards=3)
    record = replace(record, cards=tuple(replace(card, in_use=card.index != 1) for card in record.cards))
    assert [chart.title for chart in charts.build_charts(record)] == ["GPU 0", "GPU 2", "Time per step"]
    assert summary.describe_idle_gpus(record).startswith("GPU 1 sits idle")


def test_charts_are_bounded_and_keep_the_averages():
    card, steps = charts.build_charts(sample_reports.record(seconds=9000))
    assert len(card.left) <= charts.MAX_BINS
    assert len(steps.left) <= charts.MAX_BINS
    assert (card.time_unit, card.right[-1], steps.unit) == ("h", 2.5, "ms")
    assert [set(series.values) for series in card.series] == [{25}, {25}]
    assert {s.name: s.values[0] / 1000 for s in steps.series if s.values[0]} == pytest.approx(sample_reports.STEP)


def test_unknown_utilization_is_not_drawn_as_zero():
    record = sample_reports.record()
    record = replace(record, readings=tuple(replace(reading, utilization=None) for reading in record.readings))
    card = charts.build_charts(record)[0]
    assert [series.shape for series in card.series] == ["dashes"] and "not reported" in card.note


@pytest.mark.parametrize("readings", [20, 0], ids=["MIG", "no NVML"])
def test_an_estimate_stands_in_for_utilization_and_is_marked(readings):
    record = sample_reports.record(utilization_estimated=True)
    spans = tuple(replace(span, busy={"backward": 0.15}) for span in record.spans)
    unknown = tuple(replace(reading, utilization=None) for reading in record.readings[:readings])
    busy = charts.build_charts(replace(record, spans=spans, readings=unknown))[0].series[0]
    assert (busy.name, busy.values) == ("busy, estimated", [15] * 20)


def test_steps_that_were_not_timed_take_their_neighbours_phases():
    spans = [Span("training", n, 1.0, 10, 10, {"data": 1.0} if n == 1 else {}) for n in range(3)]
    steps = charts.build_charts(sample_reports.record(spans=tuple(spans)))[1]
    assert {series.name: series.values for series in steps.series if any(series.values)} == {"data": [100]}


def test_the_feed_cannot_be_closed_by_its_data():
    data = re.fullmatch("<nbg-feed hidden>([^<&]*)</nbg-feed>", html.render_chart_data(with_markup().record))[1]
    assert [chart["title"] for chart in json.loads(data)] == ["GPU", "Time per step"]


def test_lines_are_shown_among_their_neighbours():
    source = "\nfor x in loader:\n    loss = f(x)\n    loss.backward()\n    step()\n\nprint()"
    lines = build_sections(sample_reports.report(), {"Cell 5": source})[0].tables[1]
    assert [(line, str(time)) for line, time, _ in lines.rows] == [("2", ""), ("3", ""), ("4", "3 s · 15 %"), ("5", "")]
    assert lines.rows[2][2] == "    loss.backward()"


@pytest.mark.parametrize(("queued_s", "expected"), [(0.0, "about 5 %"), (10.0, "about 0.5 %")])
def test_our_own_time_costs_little_while_the_gpu_has_work_queued(queued_s, expected):
    span = Span("training", 0.0, 10.0, steps=10, sampled={"forward": 10.0}, busy={"forward": queued_s})
    assert expected in summary.describe_overhead(Record(10.0, "finished", spans=(span,), overhead_s=0.4))
