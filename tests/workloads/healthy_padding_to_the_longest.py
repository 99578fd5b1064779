# Every batch has a mask and a pad id, but is padded only to its longest row, and its rows are of similar length.
# %% expect
dict(finding="gpu-bound", never="padding", steps=40, by_hand=("shuffle=True", "shuffle=False"))
# %% setup
import torch
from torch import nn
from torch.utils.data import DataLoader

texts = [torch.randint(1, 5000, (length,)) for length in sorted(torch.randint(170, 220, (640,)).tolist())]


def collate(rows):
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"ids": ids, "is_padding": ids == 0, "topics": torch.randint(4, (len(rows),))}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5000, 768)
        layer = nn.TransformerEncoderLayer(768, 8, 3072, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
        self.head = nn.Linear(768, 4)

    def forward(self, ids, is_padding, topics):
        scores = self.head(self.encoder(self.embedding(ids), src_key_padding_mask=is_padding)[:, 0])
        return nn.functional.cross_entropy(scores, topics)


loader = DataLoader(texts, batch_size=16, shuffle=True, collate_fn=collate)
model = Classifier().to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for batch in loader:
    model(**{name: tensor.to(DEVICE) for name, tensor in batch.items()}).backward()
    optimizer.step()
    optimizer.zero_grad()
