"""Does a Hugging Face Trainer, as it is configured, take the plain run's steps? It needs no reference."""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from peat_lightning import check_training

sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(**sizes))  # or from_pretrained
data = [{"input_ids": row, "labels": row} for row in torch.randint(96, (64, 12))]
settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "gradient_checkpointing": True}

with tempfile.TemporaryDirectory() as folder:
    trainer = Trainer(model, TrainingArguments(folder, **settings, report_to=[]), train_dataset=data)
    print(check_training(trainer))
