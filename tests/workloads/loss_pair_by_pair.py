# A speaker-verification loss compares every clip with every speaker, in nested Python loops.
# %% expect
dict(
    finding="python-loop",
    line="F.cosine_similarity(voices[speaker, clip]",
    steps=70,
    by_hand=("scores = pair_by_pair(", "scores = all_at_once("),
)
# %% setup
import torch
import torch.nn.functional as F
from torch import nn


def pair_by_pair(voices, centres):
    table = voices.new_zeros(len(voices), voices.shape[1], len(centres))
    for speaker in range(len(voices)):
        for clip in range(voices.shape[1]):
            for other in range(len(centres)):
                table[speaker, clip, other] = F.cosine_similarity(voices[speaker, clip], centres[other], dim=0)
    return table


def all_at_once(voices, centres):
    return F.cosine_similarity(voices[:, :, None], centres, dim=-1)


class SpeakerLoss(nn.Module):
    def forward(self, voices):
        scores = pair_by_pair(voices, voices.mean(1))
        return (scores.logsumexp(-1) - scores.diagonal(dim1=0, dim2=2).T).mean()


loader = torch.utils.data.DataLoader(torch.randn(70 * 4, 5, 160, 40), batch_size=4, shuffle=True)
layers = [nn.Linear(40, 1536), nn.Tanh(), nn.Linear(1536, 1536), nn.Tanh(), nn.Linear(1536, 256)]
model = nn.Sequential(*layers).to(DEVICE)
criterion = SpeakerLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
# %% train
for clips in loader:
    optimizer.zero_grad()
    loss = criterion(model(clips.to(DEVICE)).mean(2))
    loss.backward()
    optimizer.step()
