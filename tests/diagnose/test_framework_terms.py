"""Findings inside a framework's `fit()` name its parts, and give its own arguments as the fix."""

import re
from dataclasses import replace

import pytest
from recorded_runs import recorded

import nbgpudiag
from nbgpudiag.diagnose.context import Context
from nbgpudiag.diagnose.engine import diagnose
from nbgpudiag.diagnose.framework_advice import advise_on_part, in_frameworks_terms
from nbgpudiag.diagnose.framework_time import notable_parts
from nbgpudiag.frameworks.parts import STEPS
from nbgpudiag.present.sections import build_sections
from nbgpudiag.record.model import Call, FrameworkPart, Gpu, LineSample, Loader, Location, Model, Record, Span
from nbgpudiag.record.results import Finding, Report

FIT = Location("Cell 2", 1, "trainer.fit(model)")
TRAINER = "Hugging Face Trainer"


def sample(seconds, kind=STEPS, phase="other", framework="Lightning", stage="training", **fields):
    return LineSample(FIT, stage, phase, "", seconds, part=FrameworkPart(framework, kind, **fields))


def record_of(samples, phases, busy, dataset="Rows"):
    seconds = sum(phases.values())
    return Record(
        wall_s=seconds,
        spans=(Span("training", 0.0, seconds, steps=100, samples=800, sampled=phases, busy=busy),),
        samples=tuple(samples),
        loaders=(Loader(dataset, 8, 0, training=True, batches=100),),
        model=Model("cuda:0"),
        utilization_estimated=True,
    )


def reworded(framework, finding, dataset="Rows"):
    record = record_of([sample(1.0, framework=framework)], {"other": 1.0}, {}, dataset)
    [finding] = in_frameworks_terms(Context(record), [finding])
    return finding


@pytest.mark.parametrize(
    ("name", "words", "command"),
    [
        (
            "lightning_checkpoints_every_step",
            "checkpoints (ModelCheckpoint)",
            "ModelCheckpoint(..., every_n_train_steps=",
        ),
        ("trainer_saves_too_often", "checkpoints in Hugging Face", "TrainingArguments(..., save_steps="),
    ],
)
def test_the_part_is_named_once_with_its_argument(name, words, command):
    first, *others = diagnose(recorded(name))
    assert words in first.title
    assert first.command.startswith(command)
    assert not {"host-code", "sync-stall"} & {finding.id for finding in others}


def test_the_split_is_a_folded_section_and_survives_saving(tmp_path):
    path = nbgpudiag.Run(recorded("lightning_checkpoints_every_step")).save(tmp_path / "run.json")
    sections = build_sections(Report(nbgpudiag.load(path).record, ()))
    [section] = [section for section in sections if section.title == "Framework"]
    [table] = section.tables
    assert not section.prominent
    assert (table.title, *table.rows[0][:2]) == ("Lightning", "Checkpoints", "ModelCheckpoint")
    assert table.rows[-1][0] == "Steps and the loop itself"


def test_a_loop_of_the_users_own_has_no_such_section():
    assert "Framework" not in [section.title for section in build_sections(Report(recorded("healthy"), ()))]


@pytest.mark.parametrize(("share", "every"), [(0.1, 15), (0.5, 150), (1.0, 3000)])
def test_the_advised_interval_is_a_multiple_that_makes_the_part_harmless(share, every):
    part = FrameworkPart(TRAINER, "logging", argument="logging_steps", every=3)
    assert advise_on_part(part, share).command == f"TrainingArguments(..., logging_steps={every})"


def test_a_part_of_a_later_version_gets_general_advice():
    assert advise_on_part(FrameworkPart("Toy", "naps"), 0.5).text == "Have Toy do this less often."


def test_a_wait_for_the_gpu_in_an_untimed_step_is_not_blamed_on_the_progress_bar():
    samples = [sample(0.5, "the progress bar", "sync"), sample(5.5, "the progress bar"), sample(3.0, "checkpoints")]
    record = record_of(samples, {"forward": 1.0, "sync": 6.0, "other": 3.0}, {"forward": 1.0, "sync": 6.0})
    assert [(time.part.kind, time.seconds) for time in notable_parts(Context(record))] == [("checkpoints", 3.0)]


def test_a_part_that_runs_behind_the_gpus_work_holds_nothing_up():
    record = record_of([sample(5.0, "logging")], {"forward": 5.0, "other": 5.0}, {"forward": 5.0, "other": 5.0})
    assert notable_parts(Context(record)) == []


def test_work_of_fit_after_the_last_step_is_not_to_be_moved_to_another_cell():
    record = record_of([sample(9.0, "checkpoints", stage="outside")], {"forward": 1.0}, {"forward": 1.0})
    record = replace(record, wall_s=10.0, spans=(*record.spans, Span("outside", 1.0, 9.0)))
    assert "host-code" not in [finding.id for finding in diagnose(record)]


WORKERS = "DataLoader(..., num_workers=4)"
PINNING = "DataLoader(..., pin_memory=True)\nx = x.to(device, non_blocking=True)"
AUTOCAST = 'with torch.autocast("cuda", dtype=torch.bfloat16):\n    loss = ...'


@pytest.mark.parametrize(
    ("framework", "dataset", "command", "expected"),
    [
        (TRAINER, "Rows", WORKERS, "TrainingArguments(..., dataloader_num_workers=4)"),
        (TRAINER, "Rows", AUTOCAST, "TrainingArguments(..., bf16=True)"),
        ("skorch", "Rows", WORKERS, "NeuralNet(..., iterator_train__num_workers=4)"),
        ("fastai", "Rows", WORKERS, "dataloaders(..., num_workers=4)"),
        ("fastai", "Rows", "DataLoader(..., persistent_workers=True)", None),
        ("fastai", "Rows", AUTOCAST, "learn = learn.to_fp16()"),
        ("Keras", "ArrayDataset", WORKERS, None),
        ("Keras", "Rows", WORKERS, WORKERS),
        ("Lightning", "Rows", PINNING, "DataLoader(..., pin_memory=True)"),
        ("Lightning", "Rows", AUTOCAST, 'Trainer(..., precision="bf16-mixed")'),
        ("Accelerate", "Rows", PINNING, PINNING),
        ("Accelerate", "Rows", AUTOCAST, 'Accelerator(..., mixed_precision="bf16")'),
    ],
)
def test_a_command_is_in_the_frameworks_terms(framework, dataset, command, expected):
    finding = Finding("slow-loading", "title", "evidence", "advice", command=command)
    assert reworded(framework, finding, dataset).command == expected


def test_the_rules_commands_have_the_form_that_is_reworded():
    record = recorded("one_worker_transforms")
    record = replace(record, samples=(*record.samples, sample(0.01, framework=TRAINER)))
    assert diagnose(record)[0].command.startswith("TrainingArguments(..., dataloader_num_workers=")


def test_a_larger_batch_names_the_frameworks_argument():
    record = recorded("tiny_batches")
    record = replace(record, samples=(*record.samples, sample(0.01, framework=TRAINER)))
    assert "`per_device_train_batch_size`" in diagnose(record)[0].advice


def test_workers_are_kept_between_epochs_only_where_the_framework_can():
    finding = Finding("worker-restarts", "title", "evidence", "advice", command="loader = DataLoader(...)")
    assert reworded(TRAINER, finding).command == "TrainingArguments(..., dataloader_persistent_workers=True)"
    assert "fastai cannot keep workers" in reworded("fastai", finding).advice


def test_each_frequent_wait_inside_the_trainer_gets_its_argument():
    counts = {"__bool__": 200, "empty_cache": 100, "item": 2}
    calls = tuple(Call(FIT, "sync", name, count, 0.1, 0.1) for name, count in counts.items())
    record = replace(record_of([sample(1.0, framework=TRAINER)], {"other": 1.0}, {}), calls=calls)
    stall = Finding("sync-stall", "title", "evidence", "advice", location=FIT, command="total += loss.detach()")
    [finding] = in_frameworks_terms(Context(record), [stall])
    assert re.findall(r"`(\w+)", finding.advice) == ["logging_nan_inf_filter", "torch_empty_cache_steps"]
    assert finding.command is None


def test_no_loop_is_advised_where_the_framework_runs_it():
    finding = Finding("loader-overhead", "title", "evidence", "advice", command="for rows in ...")
    assert reworded("Lightning", finding).command.startswith("DataLoader(dataset, batch_size=None, sampler=")
    assert reworded("skorch", finding).command is None


@pytest.mark.parametrize(
    ("framework", "words"),
    [
        ("fastai", "learn.dls.cuda()"),
        ("Keras", 'keras.device("cuda")'),
        ("skorch", 'NeuralNet(..., device="cuda")'),
        ("Lightning", 'Trainer(..., accelerator="cuda")'),
        (TRAINER, "TrainingArguments(..., use_cpu=False)"),
        ("Accelerate", "accelerator.prepare("),
    ],
)
def test_an_unused_gpu_is_turned_on_in_the_frameworks_terms(framework, words):
    record = record_of([sample(1.0, phase="forward", framework=framework)], {"forward": 1.0}, {})
    first, *_ = diagnose(replace(record, model=Model("cpu"), cards=(Gpu(0, "GPU"),)))
    assert first.id == "gpu-unused"
    assert words in first.command
