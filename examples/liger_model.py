"""Did Liger's kernels break any module of a Llama? With no GPU they run in Triton's interpreter."""

import os

import torch

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is first imported

import triton.language as tl  # noqa: E402
from liger_kernel.ops import rms_norm  # noqa: E402
from liger_kernel.transformers import apply_liger_kernel_to_llama  # noqa: E402
from transformers import LlamaConfig, LlamaForCausalLM  # noqa: E402

from peat_lightning import check_model  # noqa: E402

if not ON_GPU:
    rms_norm.rsqrt = lambda x: tl.math.rsqrt(x)  # the interpreter has no libdevice

sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(**sizes)).to("cuda" if ON_GPU else "cpu").train()  # or from_pretrained
tokens = torch.randint(96, (2, 12))


def use_liger(copy):
    apply_liger_kernel_to_llama(model=copy, swiglu=ON_GPU)  # the interpreter cannot run its SwiGLU


print(check_model(model, use_liger, kwargs={"input_ids": tokens, "labels": tokens}))
