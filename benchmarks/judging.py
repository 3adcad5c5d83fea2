"""Judges many kernels against one reference, with the pieces that `check_kernel(..., vary=False)` is made of."""

from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from peat_lightning.budgets.choice import expect
from peat_lightning.checks.options import Options, parse_allowance
from peat_lightning.checks.subjects import ReferenceOp, from_example
from peat_lightning.verdict.decide import checking_on
from peat_lightning.verdict.judge.aggregates import blind_results
from peat_lightning.verdict.judge.measure import measure
from peat_lightning.verdict.run import Runner


class Judgement(NamedTuple):
    #: What is wrong, by result.
    faults: dict[str, str]
    blind: list[str]
    #: The largest share of its limit that an element uses.
    used: float

    @property
    def passed(self):
        return not self.faults and not self.blind


def judge(kernel, reference, args, **options):
    return Judge(reference, args, **options)(kernel)


class Judge:
    """Keeps one reference's draws. `upstream` holds dO for each output, which is otherwise drawn.

    Its results are named by their places: `output 0`, `grad 1`, and `argument 2` for one that is changed in place.
    """

    def __init__(self, reference, args, upstream=None, allow=(), strict=False):
        self.args, allowance = args, parse_allowance(allow, strict)
        options = Options(tensors(args)[0].device, backward=any(x.requires_grad for x in tensors(args)))
        with checking_on(options.device):
            call = from_example(ReferenceOp(_flat(reference)), args, {}, options).load()
        if upstream is not None:
            given = {f"output[{i}]": gradient for i, gradient in enumerate(upstream)}
            call = call.but(grad_outputs={n: given[n].to(t) for n, t in call.grad_outputs.items()}, loss_scale=1.0)
        with checking_on(options.device):
            self.expected = expect(call, allowance)
        self._names = {name: f"output {i}" for i, name in enumerate(self.expected.outputs)}
        for i, name in enumerate(call.tensors):
            self._names |= {name: f"argument {i}", f"grad of {name}": f"grad {i}"}
        self.answers = self._renamed(self.expected.answers)
        self.first = self._renamed(self.expected.budgets)
        self._blind = list(self._renamed(blind_results(self.expected)))

    def __call__(self, kernel):
        outcome = self._outcome(kernel)
        measured = self._renamed(
            {name: measure(result, name, self.expected) for name, result in outcome.results.items()}
        )
        faults = {name: _described(found) for name, found in measured.items() if found.is_fault}
        faults |= {breach.kind: breach.message for breach in outcome.breaches}
        return Judgement(faults, self._blind, max((found.used for found in measured.values()), default=0.0))

    def results(self, kernel):
        return self._renamed(self._outcome(kernel).results)

    def _outcome(self, kernel):
        return Runner(_flat(kernel)).run(self.expected.call, self.expected)

    def _renamed(self, by_name):
        return {self._names[name]: value for name, value in by_name.items()}


def _flat(function):
    return lambda *args: tensors(function(*args))


def _described(measured):
    if measured.used > 1:
        return f"over by up to {measured.used:.3g} times, {measured.excess.place.text}"
    return f"slope of {measured.slope:.2g} units" if measured.slope else f"leans {measured.bias}"


def tampered(kernel, name, change):
    """`kernel`, with `change` applied to one of its results, named as a Judge names them."""
    kind, index = name.split()[0], int(name.split()[1])

    def wrong(*args):
        if kind == "grad":
            tensors(args)[index].register_hook(change)
        outputs = tensors(kernel(*args))
        if kind == "output":
            outputs[index] = _Changed.apply(outputs[index], change)
        if kind == "argument":
            tensors(args)[index].copy_(change(tensors(args)[index]))
        return outputs

    return wrong


class _Changed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, change):
        return change(value)

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def copied(args):
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), args)
