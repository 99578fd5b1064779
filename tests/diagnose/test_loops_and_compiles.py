"""`python-loop` and `recompiling` on recorded runs (simulated GPU), with single facts changed."""

from dataclasses import replace

import pytest
from recorded_runs import recorded

from nbgpudiag.diagnose.engine import diagnose


def findings(record):
    return {finding.id: finding for finding in diagnose(record)}


def with_loop(name, **facts):
    record = recorded(name)
    return replace(record, python_loops=tuple(replace(loop, **facts) for loop in record.python_loops))


def with_compiling(name, **facts):
    record = recorded(name)
    return replace(record, compiling=replace(record.compiling, **facts))


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("loss_pair_by_pair", "batch size will not help"),
        ("recurrent_cell_in_python", "a larger batch"),
        ("average_tensor_by_tensor", "all parameters in one call"),
    ],
)
def test_advice_fits_what_the_loop_goes_through(name, advice):
    assert advice in findings(recorded(name))["python-loop"].advice


def test_a_loop_is_charged_with_its_part_of_the_backward_pass():
    with_graph = findings(recorded("loss_pair_by_pair"))["python-loop"]
    without_graph = findings(with_loop("loss_pair_by_pair", graph_share=0.0))["python-loop"]
    assert "80 times a step" in with_graph.evidence
    assert "backward pass" in with_graph.evidence
    assert with_graph.share > 1.5 * without_graph.share


def test_a_backward_pass_that_looks_busy_to_cuda_events_is_charged_by_nvml():
    record = recorded("loss_pair_by_pair")
    spans = [replace(span, busy=span.busy | {"backward": span.sampled.get("backward", 0.0)}) for span in record.spans]
    record = replace(record, spans=tuple(spans))
    assert "backward pass" in findings(record)["python-loop"].evidence
    without_nvml = replace(record, readings=(), utilization_estimated=True)
    assert not any("backward pass" in finding.evidence for finding in diagnose(without_nvml))


def test_launch_bound_claims_only_what_the_loop_leaves():
    record = recorded("recurrent_cell_in_python")
    assert "launch-bound" not in findings(record)
    uncounted = findings(replace(record, python_loops=()))
    assert "loop" not in uncounted["launch-bound"].advice


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("loss_pair_by_pair", {"gpu_operations": 0}),
        ("loss_pair_by_pair", {"lines": ()}),
        ("loss_sample_by_sample_without_a_gpu", {"mean_elements": 1e6}),
        ("loss_sample_by_sample_without_a_gpu", {"operations": 25}),
    ],
)
def test_a_loop_needs_tiny_operations_on_the_models_device(name, facts):
    assert "python-loop" not in findings(with_loop(name, **facts))


def test_a_loop_that_keeps_the_gpu_busy_is_innocent():
    record = recorded("healthy_loop_of_large_operations")
    assert record.python_loops
    assert list(findings(record)) == ["gpu-bound"]


def test_recompiles_are_counted_and_explained():
    finding = findings(recorded("compiled_for_every_length"))["recompiling"]
    assert "7 more times" in finding.evidence
    assert "the shape of a tensor changes" in finding.evidence
    assert "dynamic=True" in finding.advice


def test_recompiles_are_reported_even_if_they_leave_no_steady_step():
    record = recorded("compiled_for_every_length")
    spans = tuple(span for span in record.spans if span.stage != "training")
    assert list(findings(replace(record, spans=spans))) == ["recompiling"]


def test_a_model_that_dynamo_gave_up_on_is_reported_however_long_the_run():
    assert "recompiling" in findings(with_compiling("compiled_for_every_length", recompile_s=0.001))


@pytest.mark.parametrize("facts", [{"recompiles": 2}, {"recompile_s": 0.001}])
def test_few_or_cheap_recompiles_are_healthy(facts):
    assert "recompiling" not in findings(with_compiling("compiled_for_every_epoch", **facts))


def test_one_break_that_every_layer_passes_counts_each_time():
    record = with_compiling("graph_broken_in_every_layer", skipped_functions=0)
    assert record.compiling.breaks == 1
    assert "times a step" in findings(record)["recompiling"].evidence


@pytest.mark.parametrize("facts", [{"graph_operations": 500}, {"skipped_functions": 0, "break_at": None}])
def test_breaks_that_leave_large_graphs_are_harmless(facts):
    assert "recompiling" not in findings(with_compiling("graph_broken_in_every_layer", **facts))


def test_a_healthy_loop_is_advised_to_compile_only_if_it_does_not():
    compiled = findings(recorded("healthy_compiled_for_last_batch_and_evaluation"))["gpu-bound"]
    assert "torch.compile" not in compiled.advice
    assert "torch.compile" in findings(recorded("healthy"))["gpu-bound"].advice
