"""Did Liger's kernels break any module of a Llama? With no GPU they run in Triton's interpreter."""

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import LlamaConfig, LlamaForCausalLM

from peat_lightning import check_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(**sizes)).to(DEVICE).train()  # or from_pretrained
tokens = torch.randint(96, (2, 12))


def use_liger(copy):
    apply_liger_kernel_to_llama(model=copy)


print(check_model(model, use_liger, kwargs={"input_ids": tokens, "labels": tokens}))
