# A Hugging Face encoder, called under no_grad but not marked as frozen, feeds a small tagger in every epoch.
# %% expect
dict(
    finding="frozen-recomputed",
    line="encoder(",
    steps=60,
    what_if=dict(cache_frozen=True),
    by_hand=(
        "= encoder(input_ids=ids, attention_mask=mask).last_hidden_state",
        "= kept[rows.to(DEVICE, non_blocking=True)]",
    ),
)
# %% setup
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertModel

count, length, width = 6 * 32, 128, 512
tokens = torch.randint(1, 2000, (count, length))
data = TensorDataset(tokens, torch.ones_like(tokens), tokens % 9, torch.arange(count))
loader = DataLoader(data, batch_size=32, shuffle=True, pin_memory=True)
config = BertConfig(vocab_size=2000, hidden_size=width, num_hidden_layers=8, num_attention_heads=8)
encoder = BertModel(config).to(DEVICE).eval()
tagger = nn.Sequential(nn.Linear(width, 4096), nn.GELU(), nn.Linear(4096, 9)).to(DEVICE)
optimizer = torch.optim.AdamW(tagger.parameters())

# For the change by hand: what a first epoch would leave, since the what-if measures the later ones.
with torch.no_grad():
    kept = torch.cat([encoder(part.to(DEVICE)).last_hidden_state for part in tokens.split(32)])
# %% train
for epoch in range(10):
    for *batch, rows in loader:
        ids, mask, tags = (column.to(DEVICE, non_blocking=True) for column in batch)
        with torch.no_grad():
            states = encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        loss = nn.functional.cross_entropy(tagger(states).flatten(0, 1), tags.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
