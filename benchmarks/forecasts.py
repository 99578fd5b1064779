"""Hold the forecast after a tenth of a run against the time of the whole run, without nbgpudiag. Prints Markdown.

    tests/simgpu/simgpu python -m benchmarks.forecasts [--repeat N]

Each loop evaluates and saves a checkpoint after every epoch.
"""

import argparse
import io
import logging
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from statistics import median

import lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import nbgpudiag
from benchmarks.tables import met, print_table

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EPOCHS = 60
BATCH = 32
WIDTH = 512
TOLERANCE = 0.1


class Rows(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(0.0003)
        return {"x": torch.ones(WIDTH), "labels": torch.ones(WIDTH)}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, 2048), nn.ReLU(), nn.Linear(2048, WIDTH))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}


class LitNet(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def validation_step(self, batch):
        self.log("loss", self.net(**batch)["loss"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


TRAINING = Rows(20 * BATCH)
VALIDATION = Rows(6 * BATCH)


def plain_loop(folder):
    model = Net().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(TRAINING, BATCH, shuffle=True)
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            model(batch["x"].to(DEVICE), batch["labels"].to(DEVICE))["loss"].backward()
            optimizer.step()
        with torch.no_grad():
            for batch in DataLoader(VALIDATION, BATCH):
                model(batch["x"].to(DEVICE), batch["labels"].to(DEVICE))["loss"].item()
        torch.save(model.state_dict(), folder / "model.pt")


def without_a_loader(folder):
    model = Net().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    x = torch.ones(40 * 2048, WIDTH, device=DEVICE)
    for _ in range(EPOCHS):
        for batch in x.split(2048):
            optimizer.zero_grad()
            model(batch, batch)["loss"].backward()
            optimizer.step()
        with torch.no_grad():
            model(x, x)["loss"].item()
        torch.save(model.state_dict(), folder / "model.pt")


def lightning_fit(folder):
    trainer = lightning.Trainer(max_epochs=EPOCHS, devices=1, default_root_dir=folder, logger=False)
    trainer.fit(LitNet(), DataLoader(TRAINING, BATCH, shuffle=True), DataLoader(VALIDATION, BATCH))


def trainer_train(folder):
    settings = transformers.TrainingArguments(
        folder,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
    )
    transformers.Trainer(Net(), settings, train_dataset=TRAINING, eval_dataset=VALIDATION).train()


LOOPS = {
    "Plain loop": plain_loop,
    "Plain loop without a DataLoader": without_a_loader,
    "Lightning": lightning_fit,
    "Trainer": trainer_train,
}


def run_quietly(loop):
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        loop(Path(folder))


def forecast_after(loop, seconds):
    with nbgpudiag.profile(seconds=seconds) as session:
        run_quietly(loop)
    return session.run.forecast


def judge(name, loop, repeats):
    forecast_after(loop, 1)  # the imports and caches of a first run
    began = time.perf_counter()
    run_quietly(loop)
    whole_s = time.perf_counter() - began
    errors = []
    covered = 0
    for _ in range(repeats):
        expected = forecast_after(loop, whole_s / 10)
        errors.append(expected.total_s / whole_s - 1)
        covered += expected.low_s <= whole_s <= expected.high_s
    error = median(map(abs, errors))
    return {
        "Loop": name,
        "Whole run": f"{whole_s:.0f} s",
        "Median error": f"{100 * error:.1f} %",
        "Largest": f"{100 * max(errors, key=abs):+.0f} %",
        "Within the range": f"{covered} of {repeats}",
        "Met": met(error <= TOLERANCE),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeat", type=int, default=3)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    rows = [judge(name, loop, args.repeat) for name, loop in LOOPS.items()]
    print_table(rows)
    return any(row["Met"] != "yes" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
