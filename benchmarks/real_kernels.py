"""Verdicts on Liger's and flash-linear-attention's Triton kernels: in the interpreter, or with --device cuda."""

import argparse
import sys
import time

import pandas as pd
import torch

import standin
from peat_lightning import check_kernel
from tables import show


def verdict_on(real, dtype, device, seed=0, **options):
    def draw(*shape):
        return torch.randn(shape).to(device, getattr(torch, dtype)).requires_grad_()

    torch.manual_seed(seed)
    return check_kernel(real.kernel, reference=real.reference, args=real.example(draw), allow=real.allow, **options)


def row_for(name, real, dtype, options):
    start = time.perf_counter()
    verdict = verdict_on(real, dtype, options.device, options.seed, vary=options.vary or True, seconds=options.seconds)
    print(name, verdict, file=sys.stderr, flush=True)
    faults = [finding for finding in verdict.findings if finding.severity != "note"]
    return {
        "kernel": name,
        "dtype": dtype,
        "status": verdict.status,
        "variations": len(verdict.coverage.variations),
        "refused": len(verdict.coverage.refused_variations),
        "untried": len(verdict.coverage.untried_variations),
        "mutates": any(finding.kind == "mutation" for finding in verdict.findings),
        "shown by": ", ".join(dict.fromkeys(finding.variation for finding in faults)),
        "seconds": round(time.perf_counter() - start),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", type=standin.provide)
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--only", nargs="+", default=[""], help="words in the kernels' names")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--vary", nargs="+")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    from zoo.real import REAL

    rows = [
        row_for(name, real, dtype, options)
        for name, real in REAL.items()
        for dtype in options.dtype
        if any(word in name for word in options.only)
    ]
    show({"Real kernels": pd.DataFrame(rows)}, as_json=options.json)


if __name__ == "__main__":
    main()
