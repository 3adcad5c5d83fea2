"""A tiny Llama, and a batch for it."""

import torch
import transformers

from harness import seeded

SIZES = {"hidden_size": 72, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"vocab_size": 99, "initializer_range": 0.15, "attn_implementation": "eager", "num_hidden_layers": 2}
IDS = torch.randint(99, (2, 24), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": IDS, "labels": IDS}


def llama(**settings):
    return seeded(lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | settings)))


def blamed(verdict):
    return {finding.layer for finding in verdict.findings if finding.severity != "note"}
