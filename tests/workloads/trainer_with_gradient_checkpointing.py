# The Trainer's arguments were copied from a recipe for a much larger model.
# %% expect
dict(
    finding="needless-checkpointing",
    line="gradient_checkpointing=True",
    steps=30,
    by_hand=("gradient_checkpointing=True", "gradient_checkpointing=False"),
    what_if=dict(checkpointing=False),
)
# %% setup
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

with torch.device(DEVICE):
    model = BertForSequenceClassification(BertConfig(vocab_size=2000, num_hidden_layers=3))
reviews = [{"input_ids": torch.randint(2000, (256,)), "labels": index % 2} for index in range(30 * 24)]
# %% train
arguments = TrainingArguments(
    LOCAL,
    per_device_train_batch_size=24,
    gradient_checkpointing=True,
    num_train_epochs=1,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
Trainer(model, arguments, train_dataset=reviews).train()
