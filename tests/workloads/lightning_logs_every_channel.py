# A statistic of each of 128 channels goes to TensorBoard after every batch.
# %% expect
dict(finding="host-code", line="self.log_dict", steps=40, by_hand=("index % 1 ", "index % 50 "))
# %% setup
import lightning
import torch
from lightning.pytorch.loggers import TensorBoardLogger


class Probe(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(256, 128)

    def training_step(self, batch, index):
        output = self.net(batch)
        if index % 1 == 0:
            self.log_dict({f"channel {n}": mean for n, mean in enumerate(output.detach().mean(0))})
        return output.square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


loader, model = torch.utils.data.DataLoader(torch.randn(1280, 256), batch_size=32), Probe()
logger = TensorBoardLogger(LOCAL)
trainer = lightning.Trainer(max_epochs=1, devices=1, logger=logger, log_every_n_steps=1, enable_checkpointing=False)
# %% train
trainer.fit(model, loader)
