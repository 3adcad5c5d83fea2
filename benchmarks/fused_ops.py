"""The replayed budget on fused ops with SmolLM2-135M's real tensors, beside the rules in use today."""

import argparse
import random
from pathlib import Path

import pandas as pd
import torch
from torch.utils._pytree import tree_map_only

import standin
from judging import Judge, tampered
from rules import PEERS
from tables import show
from zoo.fused_ops import FUSED_OPS, random_tensors, smollm2_tensors
from zoo.fused_ops_traps import TRAPS, trap_tensors

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
RULES = ["PEAT", *PEERS]
CORRECT, BUG, ELEMENT, SCALED = "false alarms", "planted bugs", "single wrong elements", "results 1% too large"


def trials(op, judge, strikes, chooser):
    """Yields (what is asked, name, kernel). Wrong elements and scales go into the first correct kernel's results."""
    yield from ((CORRECT, name, kernel) for name, kernel in op.correct.items())
    yield from ((BUG, name, kernel) for name, kernel in op.faulty.items())
    if not op.faulty:
        return
    kernel = next(iter(op.correct.values()))
    for name, result in judge.results(kernel).items():
        yield SCALED, name, tampered(kernel, name, lambda x: (x.double() * 1.01).to(x.dtype))
        for strike in range(strikes):
            wrong = struck(result, chooser, zero=strike % 2)
            if not torch.equal(wrong, result):
                yield ELEMENT, name, tampered(kernel, name, lambda _, wrong=wrong: wrong)


def struck(result, chooser, zero):
    """The paper's two errors: one element becomes zero, or takes the value of another."""
    values = result.flatten().clone()
    values[chooser.randrange(len(values))] = 0 if zero else values[chooser.randrange(len(values))].item()
    return values.view(result.shape)


def moved(tensor, device):
    return tensor.detach().to(device).requires_grad_(tensor.requires_grad)


def rows_for(op_name, op, source, dtype_name, options):
    example = op.example(source, DTYPES[dtype_name])
    args, upstream = tree_map_only(torch.Tensor, lambda x: moved(x, options.device), example)
    judge = Judge(op.reference, args, upstream)
    native, answers = judge.results(op.reference), judge.answers
    for asked, name, kernel in trials(op, judge, options.strikes, random.Random(f"{options.seed} {op_name}")):
        judgement, results = judge(kernel), judge.results(kernel)
        rejected = {
            rule: any(bool(rejects(results[key], native[key], answers[key])) for key in results)
            for rule, rejects in PEERS.items()
        }
        row = {"asked": asked, "dtype": dtype_name, "op": op_name, "kernel": name, "PEAT": bool(judgement.faults)}
        why = "; ".join(f"{key}: {fault}" for key, fault in judgement.faults.items())
        yield row | rejected | {"used": judgement.used, "blind": ", ".join(judgement.blind), "why": why}


def summarised(rows):
    def share(rejected):
        return f"{rejected.sum()} of {len(rejected)} ({rejected.mean():.0%})"

    in_any = rows[rows["asked"] == SCALED].groupby(["dtype", "op"], sort=False)[RULES].any().reset_index()
    counted = pd.concat([rows, in_any.assign(asked="ops with a result 1% too large")])
    correct, missed = rows[rows["asked"] == CORRECT], rows[~rows["PEAT"]]
    elements = rows[rows["asked"] == ELEMENT].pivot_table("PEAT", "op", "dtype", sort=False)
    used = correct.pivot_table("used", "op", "dtype", "max", sort=False)
    return {
        "Rejected, by rule": counted.groupby(["asked", "dtype"])[RULES].agg(share).reset_index(),
        "False alarms": correct[correct["PEAT"]][["dtype", "op", "kernel", "why"]],
        "Results that are not judged": correct[correct["blind"] != ""][["dtype", "op", "blind"]].drop_duplicates(),
        "Missed": missed[missed["asked"].isin([BUG, SCALED])][["asked", "dtype", "op", "kernel"]],
        "The most that a correct kernel uses of its budget": used.map("{:.0%}".format).reset_index(),
        "Single wrong elements caught": elements.map("{:.0%}".format).reset_index(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="CoNLL-2003's train.txt; without it the tensors are small and random")
    parser.add_argument("--layer", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0, help="picks the stretch of text and the wrong elements")
    parser.add_argument("--strikes", type=int, default=10, help="wrong elements for each result")
    parser.add_argument("--dtype", choices=DTYPES, nargs="+", default=list(DTYPES))
    parser.add_argument("--ops", nargs="+", choices=[*FUSED_OPS, *TRAPS], default=[*FUSED_OPS, *TRAPS])
    parser.add_argument("--device", default="cpu", type=standin.provide)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.text:
        words = [line.split()[0] for line in options.text.read_text().splitlines()[1:] if line]
        source = smollm2_tensors(" ".join(words[500 * options.seed :][:500]), options.layer)
    else:
        source = random_tensors(options.seed)
    source, ops = source | trap_tensors(), FUSED_OPS | TRAPS
    rows = [
        row
        for dtype in options.dtype
        for name in options.ops
        for row in rows_for(name, ops[name], source, dtype, options)
    ]
    show(summarised(pd.DataFrame(rows)), as_json=options.json)


if __name__ == "__main__":
    main()
