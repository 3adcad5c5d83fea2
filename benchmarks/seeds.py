"""Does a correct kernel ever raise an alarm? Each meets `check_kernel` on the data of many seeds."""

import argparse
import sys
import time

import pandas as pd
import torch
from torch.utils._pytree import tree_map_only

import standin
from fused_ops import DTYPES, moved
from judging import tensors
from peat_lightning import check_kernel
from real_kernels import verdict_on
from tables import show
from zoo.further_reports import FURTHER
from zoo.fused_ops import FUSED_OPS, random_tensors
from zoo.fused_ops_traps import TRAPS, trap_tensors
from zoo.later_reports import LATER
from zoo.public_bugs import KINDS, PUBLIC
from zoo.triggers import SEARCHED


def fused(seed, options):
    source = random_tensors(seed) | trap_tensors()
    for name, op in (FUSED_OPS | TRAPS).items():
        for dtype in DTYPES:
            args = tree_map_only(torch.Tensor, lambda x: moved(x, options.device), op.example(source, DTYPES[dtype])[0])
            for kernel, function in op.correct.items():
                backward = any(x.requires_grad for x in tensors(args))
                verdict = check_kernel(
                    function, reference=op.reference, args=args, backward=backward, vary=options.vary
                )
                yield f"{name}: {kernel}", dtype, verdict


def twins(seed, options):
    """Always with variations. A tensor that has a gradient is moved a little, which keeps it valid."""
    generator = torch.Generator().manual_seed(seed)

    def anew(x):
        factors = 0.75 + 0.5 * torch.rand(x.shape, generator=generator)
        return (x.detach() * factors).to(x.dtype).requires_grad_() if x.requires_grad else x

    bugs = PUBLIC | KINDS | SEARCHED | FURTHER | LATER
    distinct = {bug.reference if isinstance(bug.reference, str) else name: name for name, bug in bugs.items()}
    for name, bug in ((name, bugs[name]) for name in distinct.values()):  # a built-in op's bugs share one twin
        truth = {"op" if isinstance(bug.reference, str) else "reference": bug.reference}
        args = tree_map_only(torch.Tensor, anew, bug.plain())
        backward = any(x.requires_grad for x in tensors(args))
        yield name, "", check_kernel(bug.right, args=args, device=options.device, backward=backward, **truth)


def real(seed, options):
    from zoo.real import REAL

    for name, kernel in REAL.items():
        yield name, "float32", verdict_on(kernel, "float32", options.device, seed, vary=options.vary)


def main():
    sets = {"fused": fused, "twins": twins, "real": real}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=sets, default=list(sets))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10))
    parser.add_argument("--device", default="cpu", type=standin.provide)
    parser.add_argument("--vary", action="store_true")
    options, rows = parser.parse_args(), []
    for name in options.sets:
        for seed in options.seeds:
            start = time.perf_counter()
            for kernel, dtype, verdict in sets[name](seed, options):
                rows.append({"set": name, "kernel": kernel, "dtype": dtype, "seed": seed, "status": verdict.status})
                rows[-1]["seconds"], start = round(time.perf_counter() - start, 1), time.perf_counter()
                print(f"{kernel}, seed {seed}: {verdict.status}, {rows[-1]['seconds']} s", file=sys.stderr, flush=True)
                if not verdict:
                    print(verdict, file=sys.stderr, flush=True)
    table = pd.DataFrame(rows)
    counts = table.groupby(["set", "status"])["seconds"].agg(checks="size", slowest="max").reset_index()
    show({"Verdicts": counts, "No pass": table[table["status"] != "pass"]}, as_json=False)


if __name__ == "__main__":
    main()
