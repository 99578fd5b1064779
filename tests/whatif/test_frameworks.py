"""Real libraries' training can be rerun. The tests marked `frameworks` run under `make test-frameworks`."""

import pytest
import torch
from fingerprints import files, rerun_processes

pytestmark = [pytest.mark.usefixtures("quick"), pytest.mark.places("process")]
ON_BOTH = pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])


def check(notebook, place, weights, **changes):
    """The what-if is measured where it should be, on the same program, and leaves the weights and files alone."""
    notebook.run(f"_weights = list({weights})")
    before = [weight.detach().cpu().clone() for weight in notebook["_weights"]], files()
    result = notebook["run"].what_if(**changes)
    assert result.speedup, result.reason
    assert "differs" not in (result.reason or "")
    assert ("inside the kernel" in (result.reason or "")) == (place == "kernel"), result.reason
    assert all(torch.equal(old, now.cpu()) for old, now in zip(before[0], notebook["_weights"]))
    assert (files(), rerun_processes()) == (before[1], [])


@pytest.mark.gpu
def test_trainer_with_peft_a_fast_tokenizer_and_arguments_in_the_cell(notebook, place):
    notebook.run("""
        import peft, tokenizers, transformers
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "[UNK]": 1, "[PAD]": 2}, unk_token="[UNK]"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
        config = transformers.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1,
            intermediate_size=8)
        model = peft.get_peft_model(transformers.BertForSequenceClassification(config),
            peft.LoraConfig(task_type="SEQ_CLS", r=2))
        rows = [{**tokenizer("a"), "labels": n % 2} for n in range(96)]
    """)
    notebook.profile("""
        arguments = transformers.TrainingArguments("out", per_device_train_batch_size=4, num_train_epochs=1,
            save_steps=5, save_total_limit=2, report_to=[], use_cpu=DEVICE == "cpu")
        transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train()
    """)
    check(notebook, place, "model.parameters()", batch_size=8)


@pytest.mark.gpu
def test_accelerate(notebook, place):
    notebook.run("""
        import accelerate
        accelerate.state.AcceleratorState._reset_state(True)
        accelerator = accelerate.Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        model[0].register_forward_hook(lambda *call: None if call[2].dtype == torch.bfloat16 else 1 / 0)
    """)
    notebook.profile("""
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward((model(x) - y).square().mean()); optimizer.step(); optimizer.zero_grad()
    """)
    try:
        check(notebook, place, "model.parameters()", batch_size=8)
    finally:
        notebook.run("accelerate.state.AcceleratorState._reset_state(True)")


@pytest.mark.slow
@pytest.mark.places("process", "kernel")
def test_a_cell_that_compiles_a_triton_kernel(notebook, place, monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    setup = """
        import triton, triton.language as tl
        from triton.backends.compiler import GPUTarget
        @triton.jit
        def fill(target, SIZE: tl.constexpr):
            tl.store(target + tl.arange(0, SIZE), 1.0)
        SIZE = 16
    """
    compiling = """
        source = triton.compiler.ASTSource(fill, {"target": "*fp32", "SIZE": "constexpr"}, {"SIZE": SIZE})
        assert triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["cubin"]
    """
    notebook.loop(setup, before=compiling)
    check(notebook, place, "model.parameters()", variables={"SIZE": 32})


@pytest.mark.frameworks
def test_inductor(notebook, place):
    notebook.loop("model = torch.compile(model)")
    check(notebook, place, "model.parameters()", batch_size=8)
    notebook.run("step(*data[:4]); step(*data[:8]); torch.compiler.reset()")


@pytest.mark.frameworks
@ON_BOTH
def test_fastai(notebook, place, device):
    notebook.run("""
        from fastai.vision.all import *
        rows = list(zip(*data.tensors))
        loaders = DataLoaders.from_dsets(rows, rows[:8], bs=4, num_workers=0, device=DEVICE)
        learn = Learner(loaders, model, loss_func=MSELossFlat(), metrics=mae, cbs=[SaveModelCallback(), CSVLogger()])
    """)
    notebook.profile("learn.fit_one_cycle(2)")
    check(notebook, place, "model.parameters()")


@pytest.mark.frameworks
def test_stable_baselines3(notebook, place):
    notebook.run("""
        from stable_baselines3 import DQN
        agent = DQN("MlpPolicy", "CartPole-v1", learning_starts=8, train_freq=1, device="cpu", tensorboard_log="logs")
    """)
    notebook.profile("agent.learn(200); agent.save('agent')")
    check(notebook, place, "agent.policy.parameters()")


@pytest.mark.frameworks
@ON_BOTH
def test_skorch(notebook, place, device):
    notebook.run("""
        import skorch
        net = skorch.NeuralNetRegressor(model, max_epochs=3, batch_size=4, device=DEVICE,
            callbacks=[skorch.callbacks.Checkpoint()])
    """)
    notebook.profile("net.fit(*(tensor.numpy() for tensor in data.tensors))")
    check(notebook, place, "model.parameters()", batch_size=8)


@pytest.mark.frameworks
def test_pytorch_geometric(notebook, place):
    notebook.run("""
        import torch_geometric as pyg
        graphs = [pyg.data.Data(torch.randn(5, 4), torch.randint(5, (2, 8))) for _ in range(96)]
        loader, model = pyg.loader.DataLoader(graphs, batch_size=4), pyg.nn.GCNConv(4, 1)
        optimizer = torch.optim.Adam(model.parameters())
    """)
    notebook.profile("for batch in loader: model(batch.x, batch.edge_index).sum().backward(); optimizer.step()")
    check(notebook, place, "model.parameters()", batch_size=8, num_workers=1)


@pytest.mark.frameworks
def test_keras(notebook, place, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_TORCH_DEVICE", "cpu")  # its losses use a kernel that the simulated GPU cannot build
    notebook.run("""
        import keras
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(1)])
        model.compile("adam", "mse")
    """)
    notebook.profile("model.fit(loader, epochs=2, callbacks=[keras.callbacks.ModelCheckpoint('best.keras')])")
    check(notebook, place, "model.parameters()", batch_size=8)


@pytest.mark.frameworks
def test_a_hugging_face_data_set_on_disk(notebook, place):
    notebook.run("""
        import datasets
        datasets.Dataset.from_dict(dict(zip("xy", data.tensors))).save_to_disk("rows")
        loader = DataLoader(datasets.load_from_disk("rows").with_format("torch"), 4, shuffle=True)
    """)
    notebook.profile("for batch in loader: step(batch['x'], batch['y'])")
    check(notebook, place, "model.parameters()", num_workers=1)
