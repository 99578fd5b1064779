# A loop of the user's own has Accelerate save all of its state after every fourth batch.
# %% expect
dict(finding="host-code", line="save_state", steps=120, by_hand=("step % 4 ", "step % 100 "))
# %% setup
import torch
from accelerate import Accelerator

accelerator = Accelerator()
model = torch.nn.Linear(1024, 2048)
loader = torch.utils.data.DataLoader(torch.randn(1920, 1024), batch_size=16)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
# %% train
for step, x in enumerate(loader):
    accelerator.backward(model(x).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    if step % 4 == 0:
        accelerator.save_state(LOCAL / "state")
