"""The engine's contract with the rules: how one is added, what it may do, and what happens if it fails."""

import dataclasses
import pkgutil

import pytest
from recorded_runs import NAMES, recorded

from nbgpudiag.diagnose import engine, rules
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.diagnose.rule import Rule, Tier
from nbgpudiag.diagnose.rules import RULES
from nbgpudiag.record import codec
from nbgpudiag.record.results import Finding
from nbgpudiag.record.vocabulary import HEALTHY_KINDS, FindingKind


@pytest.mark.parametrize(
    ("name", "share", "order"),
    [
        ("healthy", 0.5, ["throttled"]),
        ("healthy", 0.01, ["gpu-bound"]),
        ("one_worker_transforms", 0.15, ["slow-loading", "throttled"]),
        ("one_worker_transforms", 0.99, ["throttled", "slow-loading"]),
    ],
)
def test_a_new_rule_is_one_function_and_one_line_and_is_ranked_with_the_others(monkeypatch, name, share, order):
    def new_rule(context):
        return Finding(FindingKind.THROTTLED, "A new cause", f"It took {context.loop.steps} steps.", "Fix it.", share)

    monkeypatch.setattr(engine, "RULES", (*RULES, Rule(new_rule, Tier.CAUSE)))
    assert [finding.id for finding in diagnose(recorded(name))] == order


def test_each_file_of_the_rules_package_is_listed_and_no_rule_twice():
    files = [f"{rules.__name__}.{module.name}" for module in pkgutil.iter_modules(rules.__path__)]
    assert {rule.check.__module__ for rule in RULES} == set(files)
    assert len({rule.check for rule in RULES}) == len(RULES)


def test_the_order_of_the_rules_has_no_effect(monkeypatch):
    forwards = [diagnose(recorded(name)) for name in NAMES]
    monkeypatch.setattr(engine, "RULES", RULES[::-1])
    assert [diagnose(recorded(name)) for name in NAMES] == forwards


def test_a_failing_rule_is_named_and_nothing_is_called_healthy(monkeypatch):
    def broken(context):
        raise ZeroDivisionError("oops")

    monkeypatch.setattr(engine, "RULES", (*RULES, Rule(broken, Tier.CAUSE)))
    (only,) = diagnose(recorded("healthy"))
    assert only.id not in HEALTHY_KINDS
    assert "broken failed (ZeroDivisionError: oops)" in only.evidence


@pytest.mark.parametrize("attribute", ["record", "judges_evaluation", "loop", "judged", "samples", "busy", "novelty"])
def test_a_context_cannot_be_changed(attribute):
    context = Context(recorded("healthy"))
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(context, attribute, None)


def test_leaving_evaluation_out_makes_a_new_context():
    context = Context(recorded("validation_one_at_a_time"))
    assert "evaluation" in {sample.stage for sample in context.samples}

    narrowed = context.without_evaluation()
    assert {sample.stage for sample in narrowed.samples} == {"training"}
    assert narrowed.judged.steps == context.training.steps
    assert context.judged.steps == context.training.steps + context.evaluation.steps


@pytest.mark.parametrize("name", NAMES)
def test_no_rule_changes_the_dicts_within_its_context(name):
    def contents(context):
        return codec.encode([context.record, context.training, context.evaluation, context.loop])

    context = Context(recorded(name))
    before = contents(context)
    for rule in RULES:
        rule.check(context)
    assert contents(context) == before
