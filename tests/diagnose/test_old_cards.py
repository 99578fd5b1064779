"""Advice names only what the card can do: bfloat16 from compute capability 8, tensor cores and compiling from 7."""

from dataclasses import replace

import pytest
from recorded_runs import NAMES, recorded

from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.record.model import FrameworkPart, LineSample

P100 = 6.0
T4 = 7.5
A100 = 8.0


def on_card(name, capability):
    record = recorded(name)
    return replace(record, cards=tuple(replace(card, capability=capability) for card in record.cards))


def healthy_verdict(capability, framework=None):
    record = replace(on_card("healthy", capability), graph_work=None)
    if framework:
        sample = LineSample(None, "training", "other", "", 1e-4, part=FrameworkPart(framework, "steps"))
        record = replace(record, samples=(*record.samples, sample))
    (verdict,) = diagnose(record)
    assert verdict.id == "gpu-bound"
    return verdict


@pytest.mark.parametrize("capability", [A100, None])
def test_bfloat16_is_advised_unless_the_card_is_known_to_lack_it(capability):
    assert "torch.bfloat16" in healthy_verdict(capability).command


def test_a_card_without_bfloat16_is_advised_float16_with_a_scaler():
    command = healthy_verdict(T4).command
    assert "torch.float16" in command
    assert "GradScaler" in command


@pytest.mark.parametrize(
    ("framework", "expected"),
    [("Lightning", 'precision="16-mixed"'), ("Accelerate", '"fp16"'), ("skorch", '"fp16"')],
)
def test_a_frameworks_setting_follows_the_card(framework, expected):
    assert expected in healthy_verdict(T4, framework).command


def test_a_card_without_tensor_cores_is_not_advised_mixed_precision():
    verdict = healthy_verdict(P100)
    assert verdict.command is None
    assert "no tensor cores" in verdict.advice


@pytest.mark.parametrize(
    ("capability", "expected"), [(P100, set()), (T4, {"gpu-bound", "launch-bound", "python-loop"})]
)
def test_compiling_is_advised_only_on_a_card_that_can_compile(capability, expected):
    findings = [finding for name in NAMES for finding in diagnose(on_card(name, capability))]
    assert {finding.id for finding in findings if "try torch.compile" in finding.advice.lower()} == expected
