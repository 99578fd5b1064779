# A text classifier on the CPU averages hashed n-grams, and Adagrad goes through the whole hash table in every step.
# %% expect
dict(
    finding="dense-embedding",
    line="nn.EmbeddingBag(",
    says="Adagrad",
    steps=40,
    env={"SIMGPU_COUNT": "0", "CORES": "1"},
    by_hand=('mode="mean")', 'mode="mean", sparse=True)'),
    what_if=dict(sparse_embeddings=True),
)
# %% setup
import lightning
import torch
from torch import nn


class Topics(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.ngrams = nn.EmbeddingBag(200_000, 48, mode="mean")
        self.head = nn.Sequential(nn.Linear(48, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 20))

    def training_step(self, batch):
        ngrams, topics = batch
        return nn.functional.cross_entropy(self.head(self.ngrams(ngrams)), topics)

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.05)


texts = torch.utils.data.TensorDataset(torch.randint(200_000, (40 * 32, 50)), torch.randint(20, (40 * 32,)))
loader = torch.utils.data.DataLoader(texts, batch_size=32)
model = Topics()
# %% train
trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(model, loader)
