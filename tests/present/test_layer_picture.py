"""The picture of the layers: its groups, its sentences, its size, and its three forms."""

import json
from dataclasses import replace

import pytest
import sample_reports
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt
from test_reports import MARKUP, every_form

from nbgpudiag.present import html, markdown
from nbgpudiag.present.layer_tree import MAX_ROWS, build_tree, walk
from nbgpudiag.present.sections import build_sections
from nbgpudiag.present.sections.model_layers import build_table
from nbgpudiag.record.layers import Layer, LayerProfile
from nbgpudiag.record.location import Location

MB = 2**20


def module(kind, ms=0.0, children=None, **figures):
    """A module that takes `ms` forward and twice that backward, besides its children, which are a list or by name."""
    if isinstance(children, list):
        children = {str(index): child for index, child in enumerate(children)}
    return kind, ms, children or {}, figures


def flatten(description, name="", parent=None):
    kind, ms, children, figures = description
    below = []
    for key, child in children.items():
        below += flatten(child, f"{name}.{key}" if name else key, name)
    direct = [layer for layer in below if layer.parent == name]
    forward_s = ms / 1000 + sum(layer.forward_s for layer in direct)
    sums = {
        field: (0 if direct else own) + sum(getattr(layer, field) or 0 for layer in direct)
        for field, own in {"flops": 10**9, "parameter_bytes": MB, "activation_bytes": 2 * MB}.items()
    }
    figures = {"calls": int(kind != "ModuleList"), **sums, **figures}
    return [Layer(name, kind, parent, forward_s=forward_s, backward_s=2 * forward_s, **figures), *below]


def profile(description, **changes):
    layers = tuple(flatten(description))
    figures = {"optimizer_s": 0.006, "flops": layers[0].flops, "matmul_flops_per_s": 1e12, **changes}
    step_s = figures.pop("step_s", layers[0].seconds + figures["optimizer_s"])
    return LayerProfile(layers, step_s, steps=5, device="cuda:0", dtype="float32", **figures)


def block(mlp_ms=3.0, **figures):
    mlp = module("Linear", mlp_ms, defined_at=Location("Cell 2", 5, "  self.mlp = nn.Linear(8, 8)"))
    return module("Block", children={"attention": module("Attention", 1.0), "mlp": mlp}, **figures)


def transformer(blocks=None):
    layers = module("ModuleList", children=blocks or [block()] * 12)
    return module("Net", children={"embed": module("Embedding", 1.0), "layers": layers, "head": module("Linear", 1.0)})


def report(layers):
    return sample_reports.report(replace(sample_reports.record(), layers=layers))


def inner_rows(description):
    return [(row.label, row.kind) for row in build_tree(profile(description))[0].children]


def test_repeated_blocks_share_a_row_and_their_children_are_summed():
    _, blocks, _ = build_tree(profile(transformer()))[0].children
    assert (blocks.label, blocks.kind) == ("layers.0 to layers.11", "12 × Block")
    attention, mlp = blocks.children
    assert (attention.label, mlp.label, mlp.path) == ("attention", "mlp", "layers.*.mlp")
    assert (mlp.total.forward_s, mlp.total.backward_s) == pytest.approx((0.036, 0.072))
    assert (mlp.total.flops, mlp.total.parameter_bytes, mlp.total.activation_bytes) == (12e9, 12 * MB, 24 * MB)


@pytest.mark.parametrize(
    "odd",
    [block(mlp_ms=30), block(frozen=True), block(parameter_bytes=1), block(recompute_s=1e-4), module("Block", 4.0)],
    ids=["slow", "frozen", "another size", "checkpointed", "other children"],
)
def test_a_block_that_differs_keeps_its_own_row(odd):
    rows = inner_rows(module("Sequential", children=[odd, block(), block(), block()]))
    assert rows == [("0", "Block"), ("1 to 3", "3 × Block")]


def test_a_first_block_that_needs_no_gradient_for_its_input_stays_in_its_group():
    rows = inner_rows(module("Sequential", children=[block(mlp_ms=2.5, flops=10**8), block(), block()]))
    assert rows == [("0 to 2", "3 × Block")]


def test_layers_that_alternate_are_grouped_without_claiming_a_range():
    rows = inner_rows(module("Sequential", children=[module("Linear", 2.0), module("ReLU", 1.0)] * 500))
    assert rows == [("0, 2, … 998", "500 × Linear"), ("1, 3, … 999", "500 × ReLU")]


def test_like_layers_with_roles_of_their_own_stay_apart():
    names = ["query", "key", "value", "norm1", "norm2"]
    rows = inner_rows(module("Attention", children=dict.fromkeys(names, module("Linear", 1.0))))
    assert [label for label, _ in rows] == names


def test_what_a_layer_does_besides_its_children_has_a_row():
    own = build_tree(profile(module("Attention", 5.0, {"out": module("Linear", 1.0)})))[0].children[-1]
    assert (own.label, own.seconds) == ("the rest of Attention", pytest.approx(0.015))


def test_only_the_costliest_path_is_open_and_it_needs_no_script():
    model = module("Net", children={"small": block(), "large": module("Stage", children={"a": block(9), "b": block()})})
    page = BeautifulSoup(html.page(report(profile(model))), "html.parser")
    folds = [(fold.summary.b.text, fold.has_attr("open")) for fold in page.select(".nbg-layers details")]
    assert folds == [("model", True), ("small", False), ("large", True), ("a", True), ("b", False)]
    assert page.select_one(".nbg-layers").parent.has_attr("open") and not page("script")
    assert len({fold["data-key"] for fold in page.select(".nbg-layers details")}) == len(folds)


def test_the_picture_says_in_words_what_is_frozen_or_recomputed_and_where_it_is_defined():
    model = module("Net", children={"backbone": block(frozen=True), "head": block(recompute_s=0.004)})
    page = BeautifulSoup(html.page(report(profile(model))), "html.parser")
    rows = [" ".join(row.get_text().split()) for row in page.select(".nbg-layer")]
    assert "Forward Backward Recomputed Arithmetic Weights Activations" in rows[0]
    assert rows[1].startswith("model Net partly frozen") and rows[2].startswith("backbone Block frozen")
    assert rows[4].endswith("Cell 2, line 5: self.mlp = nn.Linear(8, 8)")
    assert rows[5].endswith("16 ms 4 ms 8 ms 4 ms 2 GFLOP 2 MB 4 MB")


@every_form
def test_each_form_says_where_the_time_goes_and_how_much_of_the_card_is_used(show):
    shown = " ".join(show(report(profile(transformer()))).replace("`", "").split())
    assert "The largest part of a step is 12 × Block (layers.0 to layers.11), with 92 % of its time." in shown
    assert "Within that, mlp (Linear) takes 69 % of the step." in shown
    assert "By kind of layer: Linear 71 %, Attention 23 %." in shown
    assert "uses 17 % of this GPU's arithmetic speed: 167 GFLOP/s, against the 1 TFLOP/s" in shown
    assert "108 ms" in shown and "the optimizer" in shown


def test_time_outside_the_layers_is_named_where_it_is_the_largest_part():
    sentence = build_table(profile(transformer(), optimizer_s=0.45)).lead[0]
    assert "outside the layers: the optimizer (updating weights) takes 75 %" in sentence
    assert "leads with 24 %" in sentence


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"flops": None}, "n/a. The step's arithmetic could not be counted."),
        ({"flops": 0, "uncounted": ("lstm",)}, "n/a. No matrix product"),
        ({"matmul_flops_per_s": None, "no_rate_reason": "No room."}, "n/a. No room. The step does 167 GFLOP/s."),
        ({"matrix_share": 0.4}, "Such arithmetic takes 40 % of the step's time."),
        ({"uncounted": ("lstm", "fft")}, "at least 17 %"),
        ({"uncounted": tuple("abcdefg")}, "`a`, `b`, `c`, `d`, `e` and 2 more could not be counted"),
    ],
)
def test_an_unknown_rate_is_given_with_its_reason(changes, said):
    assert said in build_table(profile(transformer(), **changes)).lead[1]


def test_an_unknown_figure_is_not_shown_as_zero():
    table = build_table(profile(module("Net", 1.0, flops=None, activation_bytes=None, parameter_bytes=0)))
    assert table.rows[0][-3:] == ("n/a", "–", "n/a")


def test_parts_that_exceed_the_step_keep_their_shares_and_the_profile_s_note():
    table = build_table(profile(transformer(), step_s=0.1, notes=("The parts add up to more.",)))
    assert "The parts add up to more." in table.note and table.rows[0][1] == "96 %"


@every_form
def test_a_profile_without_layers_can_be_shown(show):
    assert "No layer took any time" in show(report(LayerProfile((), 0.0)))


def test_names_stay_text():
    def named(word):
        leaf = module(word, 1.0, defined_at=Location(word, 1, word))
        model = module(word, children={word: module(word, children={word: leaf, "other": leaf})})
        return report(profile(model, uncounted=(word,), notes=(word,), no_rate_reason=word, matmul_flops_per_s=None))

    def tags(page):  # backticks in a name move the edges of `code`
        return [(tag.name, *tag.attrs) for tag in BeautifulSoup(page, "html.parser")(True) if tag.name != "code"]

    commonmark = MarkdownIt("commonmark").enable("table")
    hostile = named('">' + MARKUP + "\n\n# a")
    assert tags(html.page(hostile)) == tags(html.page(named("x")))
    assert tags(commonmark.render(markdown.render(hostile))) == tags(commonmark.render(markdown.render(named("x"))))


def unlike_layers(widths, word):
    """A model in which no two siblings are alike, and the last of each is the costliest."""
    if not widths:
        return module(word, 1.0, defined_at=Location(word, 1, word))
    kind, _, inner, figures = unlike_layers(widths[1:], word)
    children = {f"{word}{n}": module(kind, 1.0 + n, inner, **figures, calls=n + 1) for n in range(widths[0])}
    return module(word, children=children)


@pytest.mark.parametrize("widths", [[1000], [10, 10, 10], [2] * 9, [1] * 200], ids=["wide", "even", "binary", "deep"])
def test_a_large_model_makes_a_small_picture_that_the_notebook_saves(widths):
    layers = profile(unlike_layers(widths, "layer"))
    rows = list(walk(build_tree(layers)))
    assert len(rows) <= MAX_ROWS
    for row in rows:
        assert not row.children or sum(child.seconds for child in row.children) == pytest.approx(row.seconds, rel=0.5)
    assert rows[0].costliest_child.seconds >= max(layer.seconds for layer in layers.layers if layer.parent == "")
    bundle = html.bundle(report(layers), build_sections(report(layers)), "panel-id")
    assert "The largest part of a step" in bundle["text/html"] and "Data pipeline" in bundle["text/html"]
    assert len(json.dumps(bundle, ensure_ascii=False).encode()) <= html.MAX_BUNDLE_BYTES


def test_the_notebook_saves_the_picture_of_a_thousand_repeated_modules():
    large = report(profile(transformer([block()] * 333)))
    assert 'class="nbg-layers"' in html.bundle(large, build_sections(large), "panel-id")["text/html"]


def test_long_names_do_not_make_a_saved_report_large():
    long = report(profile(unlike_layers([10, 10], "<" * 5000)))
    bundle = html.bundle(long, build_sections(long), "panel-id")
    assert len(json.dumps(bundle, ensure_ascii=False).encode()) <= html.MAX_BUNDLE_BYTES
