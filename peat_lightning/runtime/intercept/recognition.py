"""Which op a module is. A class name is a hint; a module with its own arithmetic is checked numerically."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from peat_lightning.ops.builtin.attention import Attention
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import Op
from peat_lightning.ops.registry import OPS
from peat_lightning.ops.running import run, under_autocast
from peat_lightning.ops.trees import named_tensors
from peat_lightning.runtime.intercept.finders import Formula, calls_attention, forward_of, guesses, registered_formula
from peat_lightning.runtime.intercept.quiet import quietly
from peat_lightning.step.distributed import shape_of
from peat_lightning.step.state import isolated_rng
from peat_lightning.support.flags import full_fp32
from peat_lightning.support.messages import PeatError, listing, one_line


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    module: nn.Module
    op: Op
    #: None when the module calls the op's function, whose arguments are then taken as they are passed.
    formula: Formula | None = None

    #: Whether a step without a call of it is worth a warning.
    is_expected: ClassVar[bool] = True

    @property
    def weight(self) -> Tensor | None:
        """The stored weight. Reading `module.weight` would run a parametrization, which may have state."""
        name = self.formula.weight_path if self.formula else None if isinstance(self.op, Attention) else "weight"
        weight = self.module._parameters.get(name or "")
        return None if weight is None or nn.parameter.is_lazy(weight) else weight

    @property
    def blank_weight(self) -> Tensor | None:
        """With the shape and the dtype that the op gets, and no values. Under ZeRO 3 the stored one is empty."""
        if (weight := self.weight) is None:
            return None
        blank = torch.empty(shape_of(weight), dtype=weight.dtype, device="meta")
        return blank.T if self.is_transposed else blank

    @property
    def is_transposed(self) -> bool:
        return self.formula is not None and self.formula.transposed


@dataclass(frozen=True)
class Skipped:
    name: str
    op: Op
    reason: str


def recognise(name: str, module: nn.Module, wanted: Sequence[Op]) -> Layer | Skipped | None:
    """An op that is no layer of torch's claims a module only when it is asked for."""
    for op in wanted:
        if formula := registered_formula(op, module):
            return Layer(name, module, op, formula)  # it is checked against its first real call
    if found := _recognise_layer(name, module):
        return found
    for op in (op for op in wanted if isinstance(op, Attention)):
        if isinstance(module, nn.MultiheadAttention):
            return Skipped(name, op, "nn.MultiheadAttention hides its attention inside multi_head_attention_forward")
        if calls_attention(module):
            return Layer(name, module, op)
    return None


def _recognise_layer(name: str, module: nn.Module) -> Layer | Skipped | None:
    stock = next((op for op in OPS.values() if op.layer and isinstance(module, op.layer)), None)
    if _is_quantized(module):
        return Skipped(name, stock or OPS["linear"], "its weight is quantized")
    if stock and (getattr(forward_of(module), "__module__", None) or "").startswith("torch.nn."):
        return Layer(name, module, stock)
    guessed = list(guesses(module))
    # Children and buffers may hold state, which a trial call must not touch.
    if not module._modules and not module._buffers:
        for op, formula in guessed:
            if _computes(module, formula):
                return Layer(name, module, op, formula)
    if stock:
        return Layer(name, module, stock)
    if guessed and not module._modules:
        return Skipped(name, guessed[0][0], f"{type(module).__name__} computes none of the known formulas")
    return None


def _is_quantized(module: nn.Module) -> bool:
    """Integer or 8-bit storage, a tensor subclass that stands for it, or packed weights as in GPTQ and AWQ."""
    if "qweight" in module._buffers or "_packed_params" in module._modules:
        return True
    weight = module._parameters.get("weight")
    if weight is None or isinstance(module, nn.Embedding):
        return False
    is_subclass = type(weight).__module__.startswith(("torchao", "optimum"))
    return not weight.is_floating_point() or weight.element_size() == 1 or is_subclass


def _computes(module: nn.Module, formula: Formula) -> bool:
    """Whether a copy of the module, with random parameters, gives the formula's result."""
    generator = torch.Generator().manual_seed(0)
    device = next((parameter.device for parameter in module.parameters() if not parameter.is_meta), torch.device("cpu"))

    def draw(*shape: int) -> Tensor:
        return (torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") + 0.5).to(device)

    try:
        trial = object.__new__(type(module))  # `copy` would call the constructor of a module that FSDP2 has wrapped
        vars(trial).update(vars(module), training=True)
        parameters = module._parameters.items()
        trial._parameters = {
            name: None if value is None else nn.Parameter(draw(*shape_of(value))) for name, value in parameters
        }
        # Small inputs expose eps; two ranks expose a module that treats images differently.
        inputs = [draw(2, 3, *_features(trial, formula)), 1e-3 * draw(2, 3, 5, *_features(trial, formula))]
        with torch.no_grad(), isolated_rng(device), under_autocast(device, None), full_fp32(device):
            return all(_agree(trial, forward_of(module), formula, x) for x in inputs)
    except Exception:  # whatever the module refuses, it is not this formula
        return False


def _features(module: nn.Module, formula: Formula) -> tuple[int, ...]:
    if formula.weight_path is None:
        return tuple(getattr(module, "normalized_shape", (16,)))
    shape = getattr(module, formula.weight_path).shape
    if formula.transposed:
        return shape[:1]
    return shape[1:] if isinstance(module, nn.Linear) else shape


def _agree(module: nn.Module, forward: Callable[..., Tensor], formula: Formula, x: Tensor) -> bool:
    call = formula.bind(module, x)
    expected, actual = call.op.compute(call), forward(module, x.clone())
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= 1e-4 * expected.abs().max())


def verify_reference(layer: str, native: Callable[[Call], Any], call: Call) -> Any:
    """Runs the call, and raises unless the registered op's reference gives the same."""
    subject = f"{layer!r} does not compute the reference of {call.op.name}"
    try:
        with torch.no_grad(), quietly():
            expected = run(call)
    except Exception as error:
        raise PeatError(f"{subject}, which raises on its call ({one_line(error)}); fix the reference") from error
    returned = native(call)
    if problem := disagreement(named_tensors(returned, call.op.output), expected, call):
        raise PeatError(f"{subject}: {problem}; fix the reference")
    return returned


def disagreement(outputs: dict[str, Tensor], expected: dict[str, Tensor], call: Call) -> str | None:
    """Beyond a generous rounding."""
    if not outputs or outputs.keys() != expected.keys():
        return f"it returns {listing(outputs) or 'no tensor'}, and the reference {listing(expected) or 'no tensor'}"
    for name, output in outputs.items():
        if output.shape != expected[name].shape:
            return f"it returns the shape {tuple(output.shape)}, and the reference {tuple(expected[name].shape)}"
        if output.is_floating_point():
            dtypes = (output.dtype, call.autocast or torch.float32, *call.dtypes)
            ours, theirs = output.detach().float(), expected[name].float()
            difference, size = float((ours - theirs).norm()), float(theirs.norm())
            if difference > max(1e-3, *(4 * torch.finfo(dtype).eps for dtype in dtypes)) * size:
                return f"the two differ by {difference:.2g} in a result of norm {size:.2g}"
    return None
