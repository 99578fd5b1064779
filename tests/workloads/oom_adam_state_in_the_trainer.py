# The weights and gradients fit, but Adam's two moments do not.
# %% expect
dict(
    finding="out-of-memory",
    raises="OutOfMemoryError",
    cause="too-large",
    says="too large to train",
    line="trainer.train()",
    env={"SIMGPU_MEMORY_MB": "2048"},
    no_gain="the fix lets it finish",
)
# %% setup
import torch
from torch import nn
from transformers import Trainer, TrainingArguments


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*[nn.Linear(4096, 4096, device=DEVICE) for _ in range(10)])

    def forward(self, x):
        return {"loss": self.layers(x).mean()}


arguments = TrainingArguments(LOCAL, report_to=[], save_strategy="no", disable_tqdm=True)
trainer = Trainer(Wide(), arguments, train_dataset=[{"x": torch.zeros(4096)}] * 64)
# %% train
trainer.train()
