# Lightning saves the model and the optimizer after every batch.
# %% expect
dict(finding="host-code", line="trainer.fit", steps=60, by_hand=("every_n_train_steps=1", "every_n_train_steps=50"))
# %% setup
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1024))

    def training_step(self, batch, _):
        return (self.net(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


loader, model = torch.utils.data.DataLoader(torch.randn(1920, 1024), batch_size=32), Autoencoder()
saving = ModelCheckpoint(LOCAL, every_n_train_steps=1)
trainer = lightning.Trainer(max_epochs=1, devices=1, logger=False, callbacks=[saving])
# %% train
trainer.fit(model, loader)
