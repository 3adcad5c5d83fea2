"""The peak memory of attention's FP64 reference and budgets, with SmolLM2's heads over a long causal sequence."""

import argparse

import torch

from memory import peak_memory
from peat_lightning.ops.registry import OPS
from peat_lightning.verdict.options import Options
from peat_lightning.verdict.reference import reference_for


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    tokens = parser.parse_args().tokens
    query, key, value, grad_output = (torch.randn(1, heads, tokens, 64).bfloat16() for heads in (9, 3, 3, 9))
    call = OPS["scaled_dot_product_attention"].bind(query, key, value, is_causal=True, enable_gqa=True)
    reference = reference_for(call.but(grad_outputs={"O": grad_output}), Options(torch.device("cpu")))
    peak = peak_memory() / 2**20
    print(f"{', '.join(reference.budgets)} at {tokens} tokens: the process peaked at {peak:.2f} GiB, torch included")


if __name__ == "__main__":
    main()
