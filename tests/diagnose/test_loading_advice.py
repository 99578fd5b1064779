"""The findings on loading and on a crowded machine, for recorded workloads and with single facts changed."""

from dataclasses import replace

import pytest
from recorded_runs import NAMES, RECORDINGS, recorded

import nbgpudiag
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.diagnose.worker_gain import worker_gain
from nbgpudiag.record.model import ThreadTime


def with_loader(record, **changes):
    (loader,) = record.loaders
    return replace(record, loaders=(replace(loader, **changes),))


def waiting_for(record, share):
    """The record, had this share of making a batch been waiting."""
    effort = record.loaders[0].effort
    return with_loader(record, effort=ThreadTime(effort.seconds, effort.seconds * (1 - share), 0.0, effort.batches))


def crowded(name):
    """A workload's record beside two busy processes, on one core."""
    return nbgpudiag.load(RECORDINGS / "crowded" / f"{name}.json").record


@pytest.mark.parametrize(
    ("waiting", "kinds"),
    [
        (0.6, ["slow-storage"]),
        (0.4, ["slow-storage"]),
        (0.27, ["slow-loading", "slow-storage"]),
        (0.1, ["slow-loading"]),
    ],
)
def test_the_mount_is_named_whenever_moving_the_files_would_gain(waiting, kinds):
    findings = diagnose(waiting_for(recorded("slow_mount_and_transforms"), waiting))
    assert [finding.id for finding in findings] == kinds
    assert sum(finding.share for finding in findings) <= 1
    for finding in findings:
        assert ("Image.open" in finding.location.source) or finding.id == "slow-loading"


def test_spinning_for_a_thread_that_has_no_core_does_not_hide_the_mount():
    wall_s = recorded("slow_mount_and_transforms").wall_s
    record = recorded("slow_mount_and_transforms", torch_threads=2, other_thread_queued_s=0.6 * wall_s)
    assert diagnose(waiting_for(record, 0.17))[0].id == "slow-storage"
    assert diagnose(waiting_for(record, 0.02))[0].id == "slow-loading"


@pytest.mark.parametrize(("cores", "waiting", "start"), [(16, 0.4, "Load with"), (1, 0.95, "Copy the data")])
def test_the_fix_that_gains_most_leads(cores, waiting, start):
    record = waiting_for(recorded("slow_mount_and_transforms", cores=cores), waiting)
    assert diagnose(record)[0].advice.startswith(start)


@pytest.mark.parametrize(
    ("name", "cause", "fix"),
    [
        ("whole_volume_for_one_slice", "mostly decompressing", "Store the data uncompressed"),
        ("gzipped_json_samples", "mostly parsing text", "Parse the text once"),
        ("arrow_rows_through_lists", "mostly converting formats", "Convert the data to tensors"),
    ],
)
def test_the_kind_of_work_is_named_with_its_own_fix(name, cause, fix):
    first = diagnose(recorded(name))[0]
    assert cause in first.title
    assert first.advice.startswith(fix)


def test_reading_far_more_than_a_batch_holds_is_said():
    assert "for a batch of 256 KB" in diagnose(recorded("whole_volume_for_one_slice"))[0].evidence


@pytest.mark.parametrize("cores", [2, 64])
def test_workers_are_not_advised_where_sending_costs_more_than_making(cores):
    record = recorded("small_samples_with_many_fields", cores=cores)
    first = diagnose(record)[0]
    assert "Workers would not help" in first.advice
    assert first.command is None
    assert worker_gain(Context(record), record.loaders[0], 2) < 0.6  # 0.3 by hand


def test_starting_workers_for_each_short_epoch_counts_against_them():
    record = recorded("arrow_rows_through_lists")
    short_epochs = with_loader(record, passes=record.loaders[0].batches // 2)
    assert "load with 2 workers" in diagnose(record)[0].advice
    assert diagnose(short_epochs)[0].command is None


def test_workers_that_mostly_wait_are_never_said_to_lack_cores():
    record = with_loader(waiting_for(recorded("slow_mount_and_transforms", cores=2), 0.95), num_workers=10)
    assert "workers mostly wait, so more may help" in diagnose(record)[0].advice


def test_pinning_is_not_advised_where_it_is_on():
    first = diagnose(with_loader(recorded("pageable_copies"), pin_memory=True))[0]
    assert first.advice.startswith("The loader pins its batches, but")
    assert first.command is None


def test_persistent_workers_are_not_advised_where_they_are_on():
    first = diagnose(with_loader(recorded("short_epochs_with_workers"), persistent_workers=True))[0]
    assert first.advice.startswith("Make the DataLoader once")
    assert "persistent_workers" not in first.command


@pytest.mark.parametrize("text", ["time.sleep(1)", "return rows[i]", "x = f(y) @ z"])
@pytest.mark.parametrize("name", [name for name in NAMES if recorded(name).loaders])
def test_the_text_of_a_loading_line_changes_no_finding(name, text):
    record = recorded(name)
    samples = tuple(
        replace(sample, location=replace(sample.location, source=text))
        if sample.loading and sample.location
        else sample
        for sample in record.samples
    )
    reworded = diagnose(replace(record, samples=samples))
    assert [finding.id for finding in reworded] == [finding.id for finding in diagnose(record)]


@pytest.mark.parametrize("name", ["healthy_rows_just_in_time", "healthy_accelerate_on_mig"])
def test_a_gpu_that_idles_because_of_a_neighbour_is_not_the_loaders_fault(name):
    (only,) = diagnose(crowded(name))
    assert only.id == "cpu-limit"
    assert "crowded" in only.title


def test_threads_that_wait_for_each_other_beside_a_neighbour_are_not_the_loaders_fault():
    record = crowded("healthy_rows_just_in_time")
    effort = record.loaders[0].effort
    spinning = with_loader(record, effort=replace(effort, cpu_s=effort.seconds, queued_s=0.0))
    machine = replace(record.machine, cores=2, torch_threads=2, queued_s=0.0, other_thread_queued_s=record.wall_s / 2)
    (only,) = diagnose(replace(spinning, machine=machine))
    assert (only.id, only.command) == ("cpu-limit", "torch.set_num_threads(1)")


def test_the_same_wait_on_a_quiet_machine_is_the_loaders_fault():
    record = crowded("healthy_rows_just_in_time")
    effort = record.loaders[0].effort
    quiet = with_loader(record, effort=replace(effort, cpu_s=effort.seconds, queued_s=0.0))
    assert diagnose(replace(quiet, machine=replace(record.machine, queued_s=0.0)))[0].id == "loader-overhead"


def test_a_loop_on_the_cpu_stays_healthy_beside_a_neighbour():
    (only,) = diagnose(crowded("healthy_tiny_model_on_cpu"))
    assert only.id == "cpu-bound"
    assert "crowded" in only.evidence


def test_a_real_fault_is_still_found_beside_a_neighbour():
    assert diagnose(crowded("tensor_dataset_row_by_row"))[0].id == "loader-overhead"
