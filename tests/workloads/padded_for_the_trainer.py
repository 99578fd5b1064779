# Hugging Face's Trainer on a language model, with every chat turn padded to the context's length beforehand.
# %% expect
dict(
    finding="padding",
    line='padding="max_length"',
    steps=40,
    what_if=dict(trim_padding=True),
    by_hand=("collator = default_data_collator", "collator = collate_to_longest"),
)
# %% setup
import random
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, Trainer, TrainingArguments
from transformers import default_data_collator

words = ["<end>", *(f"t{n}" for n in range(1999))]
splitter = Tokenizer(models.WordLevel(dict(zip(words, range(2000))), "<end>"))
splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="<end>", pad_token="<end>")


def encode(text):
    row = dict(tokenizer(text + " <end>", padding="max_length", max_length=384))
    row["labels"] = [token if real else -100 for token, real in zip(row["input_ids"], row["attention_mask"])]
    return row


def collate_to_longest(rows):
    longest = max(sum(row["attention_mask"]) for row in rows)
    return default_data_collator([{key: values[:longest] for key, values in row.items()} for row in rows])


turns = [encode(" ".join(random.choices(words[1:], k=random.randint(70, 130)))) for _ in range(320)]
model = GPT2LMHeadModel(GPT2Config(vocab_size=2000, n_layer=3, n_embd=1024, n_head=8, bos_token_id=0, eos_token_id=0))
arguments = TrainingArguments(LOCAL, num_train_epochs=1, save_strategy="no", report_to=[], disable_tqdm=True)
collator = default_data_collator
trainer = Trainer(model, arguments, train_dataset=turns, data_collator=collator)
# %% train
trainer.train()
