"""What the verdict catches and what it lets pass, beside four rules in use today, on recorded and on random data."""

import argparse
import random
import sys
from itertools import product
from unittest.mock import patch

import pandas as pd
import torch
import torch.nn.functional as F

import detection_figure
import workloads
from peat_lightning import Recording, check_kernel
from peat_lightning.budgets.choice import expect
from peat_lightning.checks.options import Options
from peat_lightning.checks.subjects import from_recording
from peat_lightning.faults.strike import Strike, derive_seed
from peat_lightning.faults.striking import corrupted, run_in_precision, run_phases
from peat_lightning.ops.registry import OPS
from peat_lightning.ops.running import run
from peat_lightning.recording.reader import open_archive
from peat_lightning.recording.tensors import checksum
from peat_lightning.support.work import choose_device
from peat_lightning.verdict.run import Runner
from rules import PEERS, rejections
from tables import show
from zoo.correct import CORRECT
from zoo.faulty import FAULTY
from zoo.fused import ATTENTION, FUSED
from zoo.parts import DTYPES

#: For each op, the recording and the layers that the zoo runs on: an early, a middle and a late one.
SUBJECTS = {
    "conv2d": ("ResNet-18", ["model.conv1", "layer1.0.conv1", "layer4.0.downsample.0"]),
    "batch_norm": ("ResNet-18", ["model.bn1", "layer2.0.bn1", "layer4.1.bn2"]),
    "linear": ("T5-small", ["block.0.*.q", "block.2.*.wo", "classifier"]),
    "rms_norm": ("T5-small", ["block.0.layer.0.layer_norm", "block.3.layer.1.layer_norm", "final_layer_norm"]),
    "layer_norm": ("distilgpt2", ["h.0.ln_1", "h.3.ln_2", "ln_f"]),
    ATTENTION: ("SmolLM2", ["layers.0", "layers.15"]),
    "swiglu": ("SmolLM2", ["layers.15"]),
    "cross_entropy": ("SmolLM2", ["loss"]),
}
RULES = ["PEAT", *PEERS]


def options_for(args, dtype):
    return Options(choose_device(args.device, "cpu"), getattr(torch, dtype))


def recorded_case(stored, options):
    return from_recording(stored, options).load()


def randomised(case):
    """What a usual unit test feeds a kernel: normal random tensors of the same shapes."""
    torch.manual_seed(0)
    operands = {operand.argument: torch.randn_like(case[operand.argument]) for operand in case.differentiable}
    return case.replace(operands).but(grad_outputs={name: torch.randn_like(t) for name, t in case.grad_outputs.items()})


def shared_references():
    """Every kernel meets the same cases, so each FP64 reference is computed once."""
    known = {}

    def lookup(case, allowance):
        tensors = [*case.tensors.values(), *case.grad_outputs.values()]
        settings = [value for name, value in case.arguments.items() if name not in case.tensors]
        key = (repr(settings), allowance, case.constants, *(checksum(tensor.cpu().contiguous()) for tensor in tensors))
        return known.get(key) or known.setdefault(key, expect(case, allowance))

    return patch("peat_lightning.checks.subjects.expect", lookup)


def zoo_rows(args, op, dtype):
    model, layers = SUBJECTS[op]
    recording, options = Recording(workloads.recording(model, args)), options_for(args, dtype)
    steps = [recording.steps[-1]] if model == "SmolLM2" else [recording.steps[0], recording.steps[-1]]
    cases = [recorded_case(sample, options) for sample in open_archive(recording).calls(layers, op, steps)]
    data = {"recorded": cases, "random": [randomised(case) for case in cases[-len(layers) :]]}
    data = {
        name: [(case, expect(case, options.allowance), run(case)) for case in group] for name, group in data.items()
    }
    with shared_references():
        for specimen in (*CORRECT, *FAULTY, *FUSED):
            if specimen.op != op or dtype not in specimen.dtypes:
                continue
            verdict = check_kernel(
                specimen.kernel, recording, op=op, dtype=dtype, layers=layers, steps=steps, device=args.device
            )
            worst = [finding for finding in verdict.findings if finding.severity == verdict.status]
            row = {
                "kernel": specimen.name,
                "op": op,
                "dtype": dtype,
                "expected": verdict.status if specimen.fits(verdict.status) else specimen.status,
                "status": verdict.status,
            }
            row["phase named"] = specimen.phase is None or specimen.phase in {finding.phase for finding in worst}
            row |= {"shown by": worst[0].variation if worst else "", "budget used": verdict.coverage.budget_used}
            for name, group in data.items():
                judged = [
                    rejections(Runner(specimen.kernel).run(c, r).results, n, r) for c, r, n in group if not r.obstacle
                ]
                row |= {f"{rule}, {name}": any(call[rule] for call in judged) for rule in RULES}
            print(
                f"{specimen.name}, {dtype}: {verdict if not specimen.fits(verdict.status) else 'as expected'}",
                file=sys.stderr,
                flush=True,
            )
            yield row


def zoo_of(args, op):
    """Kept in a file, so that the ops can be run apart, and an interrupted run goes on."""
    path = args.out / f"zoo-{op}.parquet"
    if not path.exists():
        pd.DataFrame(row for dtype in DTYPES for row in zoo_rows(args, op, dtype)).to_parquet(path)
    return pd.read_parquet(path)


def zoo(args):
    rows = pd.concat([zoo_of(args, op) for op in args.ops or SUBJECTS], ignore_index=True)
    rows["check_kernel"] = rows["status"].isin(["fail", "imprecise"])
    correct, faulty = rows[rows["expected"] == "pass"], rows[rows["expected"] != "pass"]
    columns = ["check_kernel", *(f"{rule}, {data}" for data in ("recorded", "random") for rule in RULES)]
    summary = pd.DataFrame({"rule and data": columns})
    for dtype in DTYPES:
        for title, group in (("false alarms", correct), ("caught", faulty)):
            own = group[group["dtype"] == dtype]
            summary[f"{title}, {dtype}"] = [f"{own[column].sum()} of {len(own)}" for column in columns]

    def by_kernel(group, cells):
        return (
            group.assign(cell=cells)
            .pivot_table("cell", "kernel", "dtype", "first", sort=False)
            .fillna("-")
            .reset_index()
        )

    used = correct["status"].where(correct["status"] != "pass", correct["budget used"].map("{:.0%}".format))
    how = faulty["shown by"].map(lambda name: "" if name in ("recorded", "") else f" ({name})")
    how += faulty["phase named"].map({True: "", False: ", wrong phase"})
    return {
        "The zoo, by rule": summary,
        "Correct kernels: the share of the budget that they use": by_kernel(correct, used),
        "Faulty kernels": by_kernel(faulty, faulty["status"] + how),
    }


def strike_call(sample, options, cells):
    """A correct kernel, but for one element of one operand. Yields each rule's answer for each cell and draw."""
    case = recorded_case(sample, options)
    reference, native = expect(case, options.allowance), run(case)
    for cell in cells:
        phase, operand, error, draw = cell
        seed = derive_seed(
            0, step=sample.step.step, layer=sample.layer, rank=0, site=(error, phase, operand), draw=draw
        )
        struck = corrupted(case, [Strike(error, phase, operand, seed=seed)])
        results = run_phases(struck.to(torch.float32), [phase])
        judged = rejections({name: result.to(case.input.dtype) for name, result in results.items()}, native, reference)
        if not judged["PEAT"]:
            exact = run_in_precision(struck, ["fp64"], [phase])
            if all(map(torch.equal, exact.values(), run_in_precision(case, ["fp64"], [phase]).values())):
                continue
        yield cell, judged


def element_rows(args, op, dtype, wholes):
    """Rows for a random choice of calls. `wholes` gets whether a kernel that errs so in every call is caught in any."""
    samples = list(open_archive(workloads.recording(SUBJECTS[op][0], args)).calls(op=op))
    samples = random.Random(0).sample(samples, args.calls) + samples
    cells = [(*site, error, draw) for site, error, draw in product(OPS[op].sites(), ("rv", "rz"), range(args.draws))]
    uncaught = set(cells)
    for index, sample in enumerate(samples):
        if index >= args.calls and not uncaught:
            break
        for cell, judged in strike_call(
            sample, options_for(args, dtype), cells if index < args.calls else sorted(uncaught)
        ):
            uncaught -= {cell} if judged["PEAT"] else set()
            if index < args.calls:
                yield {"dtype": dtype, "op": op, "site": f"{cell[0]}, {cell[1]}", "error": cell[2], **judged}
    wholes += [{"dtype": dtype, "PEAT, whole recording": cell not in uncaught} for cell in cells]


def elements(args):
    ops, wholes = ["conv2d", "batch_norm", "linear", "rms_norm", "layer_norm"], []
    rows = pd.DataFrame(
        row for dtype, op in product(("float32", "bfloat16"), ops) for row in element_rows(args, op, dtype, wholes)
    )
    cells = rows.groupby(["dtype", "op", "site", "error"], sort=False)[RULES].mean()
    summary = cells.groupby("dtype", sort=False).mean().join(pd.DataFrame(wholes).groupby("dtype").mean())
    percent = "{:.1%}".format
    tables = {"Single corrupted elements, in one call": summary.map(percent).reset_index()}
    for dtype, own in cells["PEAT"].groupby("dtype", sort=False):
        pairs = own.groupby(["site", "op"], sort=False).agg(
            lambda both: " / ".join(f"{100 * share:.0f}" for share in both)
        )
        tables[f"Percent caught in one call, RV / RZ, {dtype}"] = pairs.unstack(sort=False).reset_index()
    return tables


def pytorch(args):
    """The verdict on PyTorch's own bf16 kernels, and their gradients' error by a calculation that uses no PEAT code."""
    rows = []
    for op, weight_at in (("layer_norm", 2), ("conv2d", 1)):
        (model, layers), kernel = SUBJECTS[op], getattr(F, op)
        recording = Recording(workloads.recording(model, args))
        verdict = check_kernel(
            kernel, recording, op=op, dtype="bfloat16", layers=layers, steps=recording.steps[-1], device=args.device
        )
        errors = []
        for sample in recording.samples(layers, op, steps=recording.steps[-1]):
            gradients = []
            for dtype in (torch.bfloat16, torch.float64):
                values = [a.bfloat16().to(args.device, dtype) if torch.is_tensor(a) else a for a in sample.args]
                output = kernel(*values[:weight_at], values[weight_at].requires_grad_(), *values[weight_at + 1 :])
                gradients += torch.autograd.grad(output, values[weight_at], sample.grad_output.bfloat16().to(output))
            errors.append(
                [
                    float((g - gradients[1]).norm() / gradients[1].norm())
                    for g in (gradients[0], gradients[1].bfloat16())
                ]
            )
        outputs = ", ".join(
            dict.fromkeys(str(f.output) for f in verdict.findings if f.variation == "recorded" and f.severity != "note")
        )
        worst, rounding = max(errors)
        rows.append(
            {
                "kernel": f"F.{op}",
                "status": verdict.status,
                "outputs": outputs,
                "dW's error": f"{worst:.2%}",
                "from rounding alone": f"{rounding:.2%}",
            }
        )
        print(verdict, file=sys.stderr)
    return {"PyTorch's own bf16 kernels": pd.DataFrame(rows)}


def figure(args):
    detection_figure.draw(Recording(workloads.recording("ResNet-18", args))).savefig(
        args.out / "tolerances.png", dpi=100
    )
    return {"Figures 5 and 18": pd.DataFrame({"file": [str(args.out / "tolerances.png")]})}


def main():
    parts = {part.__name__: part for part in (zoo, elements, pytorch, figure)}
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_flags(parser)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--ops", nargs="+", choices=SUBJECTS, help="run the zoo for these ops only")
    parser.add_argument("--calls", type=int, default=15, help="recorded calls of each op that get corrupted elements")
    parser.add_argument("--draws", type=int, default=2, help="draws for each call, site and error")
    args = parser.parse_args()
    show({title: table for name in args.parts for title, table in parts[name](args).items()}, as_json=args.json)


if __name__ == "__main__":
    main()
