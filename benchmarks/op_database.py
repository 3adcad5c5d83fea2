"""PyTorch's own op database as a test set: does each op pass `check_kernel`, and does one wrong element show?

In FP32 the kernel is the op itself. In bf16 it is the FP32 op, rounded once.
"""

import argparse
import random
import warnings
from collections import Counter
from itertools import islice
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

import standin
from judging import tensors
from peat_lightning import check_kernel
from peat_lightning.budgets.taped.tape import Unreplayable
from peat_lightning.step.state import random_state
from peat_lightning.support.messages import one_line

#: How far the wrong element is off: this share of its own size, or of the result's RMS if that is more.
WRONG_BY = {torch.float32: 1e-3, torch.bfloat16: 0.25}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
MOST_SAMPLES = 40


class Outcome(NamedTuple):
    #: One of good, false alarm, not judged, missed, refused, crash and left out.
    kind: str
    cause: str = ""


def differentiable_ops(dtype, device):
    return [
        op for op in op_db if op.supports_autograd and dtype in op.supported_dtypes(device.replace(standin.NAME, "cpu"))
    ]


def outcome(op, dtype, seed, vary, device):
    found = _outcome(op, dtype, seed, vary, device)
    is_dead = device == standin.NAME and standin.revive()
    return Outcome("crash", f"a device-side assert, and then: {found}") if is_dead else found


def _outcome(op, dtype, seed, vary, device):
    with warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")
        case = _case(op, dtype, seed, device)
        if isinstance(case, str):
            return Outcome("left out", case)
        try:
            return _judged(*case, dtype, random.Random(f"{seed} {op.full_name}"), vary)
        except Unreplayable as error:
            return Outcome("refused", one_line(error))
        except Exception as error:
            return Outcome("crash", one_line(error))


def _case(op, dtype, seed, device):
    """The reference and arguments of a sample that the seed picks, or why the op has none to judge."""
    if device == standin.NAME and op.name == "sgn":
        return "has a gradient of zeros with no memory, which the stand-in cannot hold"
    torch.manual_seed(seed)
    try:
        samples = list(islice(op.sample_inputs(device, dtype, True), MOST_SAMPLES))
    except NotImplementedError:
        return "has no sample on this device"
    random.Random(f"{seed} {op.full_name}").shuffle(samples)
    reason = "has no sample"
    for sample in samples:
        reference, args = _as_function(op, sample)
        if not (reason := _unfit(reference, args)):
            return reference, args
    return reason


def _as_function(op, sample):
    """Where a result is unique only up to a sign, the database has a function that removes the choice."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs), lambda x: isinstance(x, torch.Size))

    def reference(*leaves):
        first, args, kwargs = tree_unflatten(list(leaves), structure)
        return sample.output_process_fn_grad(op.op(first, *args, **kwargs))

    return lambda *xs: reference(*_filled(leaves, xs)), [leaf for leaf in leaves if torch.is_tensor(leaf)]


def _filled(leaves, values):
    following = iter(values)
    return [next(following) if torch.is_tensor(leaf) else leaf for leaf in leaves]


def _unfit(reference, args):
    if any(x.layout != torch.strided for x in args):
        return "is sparse"
    try:
        with _RandomOps() as watch:
            outputs = tensors(reference(*[x.detach().clone().requires_grad_(x.requires_grad) for x in args]))
        if any(output.is_complex() or output.layout != torch.strided for output in outputs):
            return "has complex or sparse results"
        if not (live := [output for output in outputs if output.requires_grad and output.numel()]):
            return "has no differentiable result"
        torch.autograd.backward(live, [torch.ones_like(output) for output in live])
    except Exception:
        return "raises by itself"
    return "is random" if watch.drew else None


class _RandomOps(torch.utils._python_dispatch.TorchDispatchMode):
    """The database seeds its random ops and puts the state back, so only a look at each call tells."""

    drew = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        before = _random_states()
        result = op(*args, **(kwargs or {}))
        self.drew |= not torch.equal(before, _random_states())
        return result


def _random_states():
    return torch.cat(random_state(torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")))


def _judged(reference, args, dtype, chooser, vary):
    def outputs(*args):
        return tensors(reference(*args))

    def check(kernel, **options):
        return check_kernel(kernel, reference=outputs, args=args, allow="mutation", **options)

    nominal = outputs(*[x.detach().clone().requires_grad_(x.requires_grad) for x in args])
    kernel = outputs if dtype == torch.float32 else _rounded_once(outputs, nominal)
    verdict = check(kernel, vary=vary)
    if verdict.status != "pass":
        finding = verdict.findings[0]
        kind = "not judged" if verdict.status == "inconclusive" else "false alarm"
        return Outcome(kind, f"{finding.output or finding.kind}, {finding.variation}: {finding.message}")
    places = [("output", i) for i, x in enumerate(nominal) if x.is_floating_point() and x.isfinite().any()]
    places += [("grad", i) for i, x in enumerate(args) if x.requires_grad and x.numel() and x.is_floating_point()]
    place = chooser.choice(places)
    wrong = check(_with_wrong_result(kernel, place, WRONG_BY[dtype], chooser.random()), vary=False)
    return Outcome("good") if wrong.status in ("fail", "imprecise") else Outcome("missed", f"{place[0]} {place[1]}")


def _with_wrong_result(kernel, place, share, position):
    def wrong(*args):
        kind, index = place
        if kind == "output":
            outputs = kernel(*args)
            return [
                _Replaced.apply(x, _with_one_wrong(x, share, position)) if i == index else x
                for i, x in enumerate(outputs)
            ]
        hooked = args[index].view_as(args[index])
        hooked.register_hook(lambda gradient: _with_one_wrong(gradient, share, position))
        outputs = kernel(*args[:index], hooked, *args[index + 1 :])
        first = next(i for i, x in enumerate(outputs) if x.requires_grad)  # so that an unused argument has a gradient
        return [_Touching.apply(x, hooked) if i == first else x for i, x in enumerate(outputs)]

    return wrong


class _Replaced(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, wrong):
        return wrong.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class _Touching(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, other):
        ctx.zeros = torch.zeros_like(other)
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, ctx.zeros


def _rounded_once(reference, nominal):
    def kernel(*args):
        outputs = tensors(reference(*(wide := [x.float() if x.dtype == torch.bfloat16 else x for x in args])))
        for given, own in zip(args, wide, strict=True):
            if own is not given and not given.requires_grad and not torch.equal(given, own):
                given.copy_(own)  # running statistics
        return [output.to(nominal[i].dtype) for i, output in enumerate(outputs)]

    return kernel


def _with_one_wrong(result, share, position):
    values = result.detach().to_dense().double().flatten().clone()
    finite = values.isfinite().nonzero()[:, 0]
    index = finite[int(position * len(finite))]
    values[index] += share * (max(abs(values[index]), values[finite].square().mean().sqrt()) or 1)
    return values.view(result.shape).to(result.dtype)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="picks each op's sample and its wrong element")
    parser.add_argument("--dtype", choices=DTYPES, nargs="+", default=list(DTYPES))
    parser.add_argument("--device", default="cpu", type=standin.provide)
    parser.add_argument("--ops", nargs="+", help="only these, by their full names")
    parser.add_argument("--part", type=int, help="only so many ops, which the seed picks")
    parser.add_argument("--vary", action="store_true", help="the op must also pass the default variations")
    parser.add_argument("--least", type=float, default=0.96, help="exit with 1 below this share, or after a crash")
    options = parser.parse_args()
    met = [report(name, options) for name in options.dtype]
    return 0 if all(met) else 1


def report(name, options):
    ops = [
        op for op in differentiable_ops(DTYPES[name], options.device) if not options.ops or op.full_name in options.ops
    ]
    ops = random.Random(f"{options.seed} {name}").sample(ops, options.part) if options.part else ops
    outcomes = {op.full_name: outcome(op, DTYPES[name], options.seed, options.vary, options.device) for op in ops}
    counts = Counter(kind for kind, _ in outcomes.values())
    judged = len(outcomes) - counts["left out"]
    share = counts["good"] / max(judged, 1)
    print(f"{name}: {counts['good']} of {judged} ops pass and show one wrong element ({share:.1%})")
    print("  left out:", dict(Counter(cause for kind, cause in outcomes.values() if kind == "left out")))
    for op, (kind, cause) in sorted(outcomes.items(), key=lambda item: item[1].kind):
        if kind not in ("good", "left out"):
            print(f"  {kind:12} {op:45} {cause[:200]}", flush=True)
    return share >= options.least and not counts["crash"]


if __name__ == "__main__":
    raise SystemExit(main())
