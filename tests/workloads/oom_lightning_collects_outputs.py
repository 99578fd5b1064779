# A LightningModule collects each output for the epoch's end. Lightning moves the model off the card as it fails.
# %% expect
dict(
    finding="out-of-memory",
    raises="OutOfMemoryError",
    cause="growth",
    says=".outputs`",
    line="self.outputs.append",
    env={"SIMGPU_MEMORY_MB": "2048"},
    no_gain="the fix lets it finish",
)
# %% setup
import lightning
import torch


class Segmenter(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(64, 131072)
        self.outputs = []

    def training_step(self, batch, _):
        masks = self.net(batch)
        self.outputs.append(masks.detach())
        return masks.mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


loader, model = torch.utils.data.DataLoader(torch.randn(6400, 64), batch_size=64), Segmenter()
trainer = lightning.Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
# %% train
trainer.fit(model, loader)
