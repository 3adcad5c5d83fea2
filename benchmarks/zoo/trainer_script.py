"""A language model in Hugging Face's Trainer, under accumulation, on rows with uneven numbers of labels."""

import argparse

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--model", help="default: a tiny Llama")
parser.add_argument("--accumulate", type=int, default=4)
parser.add_argument("--attention", default="sdpa")
parser.add_argument("--epsilon", type=float)
parser.add_argument("--gpu", action="store_true")
options = parser.parse_args()

rows = torch.randint(96, (64, 16), generator=torch.Generator().manual_seed(0))
data = [
    {"input_ids": row, "labels": row.masked_fill(torch.arange(16) < i * 5 % 12, -100)} for i, row in enumerate(rows)
]
settings = {"attn_implementation": options.attention} | ({"rms_norm_eps": options.epsilon} if options.epsilon else {})
torch.manual_seed(0)
if options.model:
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, **settings)
else:
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=96, **sizes, **settings))
arguments = transformers.TrainingArguments(
    "out",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=options.accumulate,
    use_cpu=not options.gpu,
    report_to=[],
)
transformers.Trainer(model, arguments, train_dataset=data).train()
