# Hugging Face's Trainer writes a whole checkpoint every second step.
# %% expect
dict(finding="host-code", line="trainer.train", steps=40, by_hand=("save_steps=2", "save_steps=40"))
# %% setup
import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

rows = [{"input_ids": torch.randint(30_000, (32,)), "labels": n % 2} for n in range(320)]
config = BertConfig(hidden_size=128, num_hidden_layers=1, num_attention_heads=2, intermediate_size=256)
arguments = TrainingArguments(LOCAL, num_train_epochs=1, save_steps=2, save_total_limit=1, report_to=[])
trainer = Trainer(BertForSequenceClassification(config), arguments, train_dataset=rows)
# %% train
trainer.train()
