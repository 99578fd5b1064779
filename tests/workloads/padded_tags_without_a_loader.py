# A tagger that slices its batches from one padded tensor, with a key-padding mask and a label for each token.
# %% expect
dict(
    finding="padding",
    line="pad_sequence(",
    steps=40,
    what_if=dict(trim_padding=True),
    by_hand=("start + 16]", "start + 16, :80]"),
)
# %% setup
import torch
from torch import nn

lengths = [*torch.randint(30, 80, (640,)).tolist(), 320]  # the last one, a whole page, is never trained on
words = nn.utils.rnn.pad_sequence([torch.randint(1, 5000, (n,)) for n in lengths], batch_first=True)
tags = torch.randint(9, words.shape).masked_fill(words == 0, -100)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5000, 768)
        layer = nn.TransformerEncoderLayer(768, 8, 3072, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
        self.head = nn.Linear(768, 9)

    def forward(self, ids, is_padding):
        return self.head(self.encoder(self.embedding(ids), src_key_padding_mask=is_padding))


model = Tagger().to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for start in range(0, 640, 16):
    ids = words[start : start + 16].to(DEVICE)
    labels = tags[start : start + 16].to(DEVICE)
    loss = nn.functional.cross_entropy(model(ids, ids == 0).flatten(0, 1), labels.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
