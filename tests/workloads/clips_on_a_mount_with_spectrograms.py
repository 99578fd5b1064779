# Sound clips on a network drive, turned into spectrograms by two workers.
# %% expect
dict(finding="slow-storage", line="wave.open", slow_ms=12, steps=40, by_hand=("root = SLOW", "root = LOCAL"))
# %% setup
import wave
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

for n in range(320):
    with wave.open(str(LOCAL / f"{n}.wav"), "wb") as clip:
        clip.setparams((1, 2, 16000, 0, "NONE", ""))
        clip.writeframes(np.random.randint(-999, 999, 32000, np.int16).tobytes())
root = SLOW


class Clips(Dataset):
    def __len__(self):
        return 320

    def __getitem__(self, n):
        with wave.open(str(root / f"{n}.wav")) as clip:
            sound = np.frombuffer(clip.readframes(32000), np.int16) / 32768
        frames = np.lib.stride_tricks.sliding_window_view(sound, 1024)[::48] * np.hanning(1024)
        return torch.tensor(np.log(np.abs(np.fft.rfft(frames)) + 1e-6)[::8, :128], dtype=torch.float32)[None]


loader = DataLoader(Clips(), batch_size=8, shuffle=True, num_workers=2)
model = nn.Sequential(nn.Conv2d(1, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3)).to(DEVICE)
optimizer = torch.optim.Adam(model.parameters())
# %% train
for x in loader:
    optimizer.zero_grad()
    model(x.to(DEVICE)).mean().backward()
    optimizer.step()
