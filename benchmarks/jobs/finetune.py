"""Train a small BERT to classify sequences with Hugging Face's Trainer, and evaluate it. It downloads nothing."""

import sys
import tempfile

import torch
from transformers import AutoModelForSequenceClassification, BertConfig, Trainer, TrainingArguments, set_seed

set_seed(seed := int(sys.argv[1]))
shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
model = AutoModelForSequenceClassification.from_config(BertConfig(vocab_size=100, **shape))
examples = [{"input_ids": tokens, "labels": tokens[0] % 2} for tokens in torch.randint(100, (320, 16))]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, seed=seed, num_train_epochs=1, use_cpu=True, disable_tqdm=True, report_to=[])
    trainer = Trainer(model, arguments, train_dataset=examples[:256], eval_dataset=examples[256:])
    trainer.train()
    print("loss:", trainer.evaluate()["eval_loss"])
