"""Mixed precision that a framework turns on inside `forward` is seen, so that it is not advised again."""

import pytest
import torch

import nbgpudiag

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture
def language_model(tmp_path, monkeypatch):
    import accelerate
    import peft
    import transformers

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    accelerate.state.AcceleratorState._reset_state(True)
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    adapters = peft.LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True)
    yield peft.get_peft_model(transformers.GPT2LMHeadModel(config), adapters)
    accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize("bf16", [True, False])
def test_trainer(language_model, bf16):
    import transformers

    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (32, 8))]
    arguments = transformers.TrainingArguments(
        "out", max_steps=4, gradient_accumulation_steps=2, bf16=bf16, save_strategy="no", report_to=[]
    )
    trainer = transformers.Trainer(language_model, arguments, train_dataset=rows)
    with nbgpudiag.profile() as session:
        trainer.train()
    assert session.run.record.model.autocast == bf16


def test_accelerate(language_model):
    import accelerate

    accelerator = accelerate.Accelerator(mixed_precision="bf16")
    model = accelerator.prepare(language_model)
    with nbgpudiag.profile() as session:
        for tokens in torch.randint(32, (4, 4, 8), device="cuda"):
            accelerator.backward(model(input_ids=tokens, labels=tokens).loss)
    assert session.run.record.model.autocast
