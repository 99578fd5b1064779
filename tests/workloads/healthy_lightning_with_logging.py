# Lightning logs every batch and shows the loss, so Python spends most of its time there, waiting for a busy GPU.
# %% expect
dict(finding="gpu-bound", steps=50, by_hand=("log_every_n_steps=1", "log_every_n_steps=50"))
# %% setup
import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn


class Denoiser(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Upsample(128), nn.Conv2d(3, 256, 3), nn.ReLU(), nn.Conv2d(256, 256, 3))

    def training_step(self, batch, _):
        loss = self.net(batch).mean()
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


loader, model = torch.utils.data.DataLoader(torch.randn(400, 3, 16, 16), batch_size=8), Denoiser()
trainer = lightning.Trainer(max_epochs=1, devices=1, logger=CSVLogger(LOCAL), log_every_n_steps=1)
# %% train
trainer.fit(model, loader)
