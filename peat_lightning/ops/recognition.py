"""Which op a module is. A class name is a hint; a module with its own arithmetic is checked numerically."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from peat_lightning.messages import PeatError
from peat_lightning.ops.base import Call, Formula, Op
from peat_lightning.ops.registry import OPS
from peat_lightning.randomness import own_randomness


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    module: nn.Module
    op: Op
    #: None when the module calls the op's function, whose arguments are then taken as they are passed.
    formula: Formula | None = None

    @property
    def weight(self) -> Tensor | None:
        """The stored weight. Reading `module.weight` would run a parametrization, which may have state."""
        name = self.formula.parameters.get("weight", "") if self.formula else "weight"
        weight = self.module._parameters.get(name) if "weight" in self.op.arguments else None
        return None if weight is None or nn.parameter.is_lazy(weight) else weight


@dataclass(frozen=True)
class Skipped:
    name: str
    op: Op
    reason: str


def recognise(name: str, module: nn.Module, wanted: Sequence[Op]) -> Layer | Skipped | None:
    """An op outside the defaults claims a module only when it is asked for."""
    for op in wanted:
        if op.estimated and (formula := next(op.formulas(module), None)):
            return Layer(name, module, op, formula)  # it is checked against its first real call
    if found := _recognise_default(name, module):
        return found
    for op in wanted:
        if reason := op.obstacle(module):
            return Skipped(name, op, reason)
        if op.is_called_by(module):
            return Layer(name, module, op)
    return None


def _recognise_default(name: str, module: nn.Module) -> Layer | Skipped | None:
    stock = next((op for op in OPS.values() if isinstance(module, op.modules)), None)
    if _is_quantized(module):
        return Skipped(name, stock or OPS["linear"], "its weight is quantized")
    if stock and type(module).forward.__module__.startswith("torch.nn."):
        return Layer(name, module, stock)
    guesses = [(op, formula) for op in OPS.values() if op.by_default for formula in op.formulas(module)]
    # Children and buffers may hold state, which a trial call must not touch.
    if not module._modules and not module._buffers:
        for op, formula in guesses:
            if _computes(module, formula):
                return Layer(name, module, op, formula)
    if stock:
        return Layer(name, module, stock)
    if guesses and not module._modules:
        return Skipped(name, guesses[0][0], f"{type(module).__name__} computes none of the known formulas")
    return None


def _is_quantized(module: nn.Module) -> bool:
    """Integer or 8-bit storage, a tensor subclass that stands for it, or packed weights as in GPTQ and AWQ."""
    if "qweight" in module._buffers or "_packed_params" in module._modules:
        return True
    weight = module._parameters.get("weight")
    if weight is None or isinstance(module, nn.Embedding):
        return False
    return (
        not weight.is_floating_point()
        or weight.element_size() == 1
        or type(weight).__module__.startswith(("torchao", "optimum"))
    )


def _computes(module: nn.Module, formula: Formula) -> bool:
    """Whether a copy of the module, with random parameters, gives the formula's result."""
    generator = torch.Generator().manual_seed(0)
    device = next((parameter.device for parameter in module.parameters() if not parameter.is_meta), torch.device("cpu"))

    def draw(*shape: int) -> Tensor:
        return (torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") + 0.5).to(device)

    try:
        trial = copy.copy(module)
        trial.training = True
        trial._parameters = {
            name: None if value is None else nn.Parameter(draw(*value.shape))
            for name, value in module._parameters.items()
        }
        # Small inputs expose eps; two ranks expose a module that treats images differently.
        inputs = [draw(2, 3, *_features(trial, formula)), 1e-3 * draw(2, 3, 5, *_features(trial, formula))]
        with torch.no_grad(), own_randomness(device):
            return all(_agree(trial, formula, x) for x in inputs)
    except Exception:  # whatever the module refuses, it is not this formula
        return False


def _features(module: nn.Module, formula: Formula) -> tuple[int, ...]:
    if "weight" not in formula.parameters:
        return tuple(getattr(module, "normalized_shape", (16,)))
    shape = getattr(module, formula.parameters["weight"]).shape
    if formula.transposed:
        return shape[:1]
    return shape[1:] if isinstance(module, nn.Linear) else shape


def _agree(module: nn.Module, formula: Formula, x: Tensor) -> bool:
    call = formula.bind(module, x)
    expected, actual = call.op.compute(call), type(module).forward(module, x.clone())
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= 1e-4 * expected.abs().max())


def verify_reference(layer: Layer, call: Call, output: object) -> None:
    """Raise unless a registered op's reference gives what its module just gave, up to a generous rounding."""
    subject = f"{layer.name!r} does not compute the reference of {layer.op.name}"
    if not isinstance(output, Tensor):
        raise PeatError(f"{subject}: it returns a {type(output).__name__}; register a module that returns one tensor")
    with torch.no_grad():
        expected = layer.op.compute(call)
    if expected.shape != output.shape:
        raise PeatError(
            f"{subject}: it returns the shape {tuple(output.shape)}, and the reference {tuple(expected.shape)}"
        )
    eps = max(torch.finfo(tensor.dtype).eps for tensor in (output, call.input))
    difference, size = (float(t.float().norm()) for t in (output.detach() - expected, expected))
    if difference > max(1e-3, 4 * eps) * size:
        raise PeatError(
            f"{subject}: the two differ by {difference:.2g} in a result of norm {size:.2g}; mend the reference"
        )
