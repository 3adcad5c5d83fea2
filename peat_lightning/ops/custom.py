"""`register_op`: a user's own op, from a module class and a plain-PyTorch reference."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from peat_lightning.messages import PeatError, listing
from peat_lightning.ops.base import Call, Formula, Op, Operand
from peat_lightning.ops.registry import OPS
from peat_lightning.ops.rounding import FP32_UNIT, Budget, Rounding

_GRADIENTS = {"input": "dA", "weight": "dW", "bias": "dB"}
#: With this many perturbations, an estimate of the response is rarely low enough for this margin to be used up.
_PERTURBATIONS, _MARGIN = 16, 6


def register_op(
    module: type[nn.Module],
    reference: Callable[..., Tensor],
    *,
    name: str | None = None,
    attributes: Mapping[str, str] | None = None,
) -> str:
    """Makes a module class an op that can be recorded, struck, played back and checked. Returns the op's name.

    Args:
        module: The class. Its `forward` must return one tensor, and compute what `reference` does.
        reference: The op in plain PyTorch, which must run in FP64 too. It takes `forward`'s inputs first, in order,
            and then whichever of the module's parameters and settings it needs, by their names.
            A kernel for the op has the same signature.
        name: What `op=` calls it. The default is the reference's name.
        attributes: The module's attribute for any argument that is named otherwise, such as `{"w1": "up.weight"}`.
    """
    if not (isinstance(module, type) and issubclass(module, nn.Module)) or not callable(reference):
        raise PeatError(f"register_op takes a module class and a function, and received {module!r} and {reference!r}")
    name = name or getattr(reference, "__name__", "")
    if not name.isidentifier() or name == "all" or (name in OPS and not isinstance(OPS[name], CustomOp)):
        raise PeatError(f"{name!r} cannot name a new op; pass name= with an identifier that no built-in op has")
    OPS[name] = CustomOp(name, module, reference, attributes or {})
    return name


class CustomOp(Op):
    autocasts = False
    estimated = True

    def __init__(
        self, name: str, module: type[nn.Module], reference: Callable[..., Tensor], attributes: Mapping[str, str]
    ) -> None:
        self.name, self.function, self._module = name, reference, module
        parameters = _named_parameters(reference)
        self.arguments = {p.name: None if p.default is p.empty else p.default for p in parameters}
        self.keyword_only = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        if unknown := attributes.keys() - self.arguments.keys():
            raise PeatError(f"attributes names {listing(unknown)}, and {name} takes only {listing(self.arguments)}")
        self._forward = inspect.signature(module.forward)
        inputs = [p.name for p in _named_parameters(module.forward)][1:]
        self._inputs = dict(zip([key for key in self.arguments if key not in attributes], inputs, strict=False))
        self._attributes = {key: attributes.get(key, key) for key in self.arguments if key not in self._inputs}
        self._optional = {p.name for p in parameters if p.default is not p.empty}
        self.operands = tuple(
            Operand(
                key,
                key,
                _GRADIENTS.get(key, f"d{key}"),
                "input_grad" if key in self._inputs else "weight_grad",
                may_be_constant=index > 0,
            )
            for index, key in enumerate(self.arguments)
        )

    def formulas(self, module: nn.Module) -> Iterator[Formula]:
        if not isinstance(module, self._module):
            return
        paths = {key: path for key, path in self._attributes.items() if _has(module, path)}
        if missing := self._attributes.keys() - paths.keys() - self._optional:
            raise PeatError(
                f"{self.name} takes {listing(sorted(missing))}, which is neither an input of "
                f"{type(module).__name__}.forward nor an attribute; map it with attributes="
            )

        def bind(layer: nn.Module, *args: Any, **kwargs: Any) -> Call:
            given = self._forward.bind(layer, *args, **kwargs)
            given.apply_defaults()
            inputs = {key: given.arguments[source] for key, source in self._inputs.items()}
            return self.bind(**inputs, **{key: attrgetter(path)(layer) for key, path in paths.items()})

        names = {name for name, _ in module.named_parameters(remove_duplicate=False)}
        yield Formula(bind, {key: path for key, path in paths.items() if path in names})

    def budgets(
        self, call: Call, grad_output: Tensor | None, results: Mapping[str, Tensor], rounding: Rounding
    ) -> dict[str, Budget]:
        """Estimated from how far the results move when every operand moves by one rounding."""
        tensors = [call[operand.argument] for operand in call.operands]
        longest = max(max(tensor.shape[-1:].numel(), tensor.shape[:-1].numel()) for tensor in tensors)
        summing = FP32_UNIT * math.sqrt(longest) / 2
        unit = rounding.unit + summing
        budgets = {}
        for name, response in self._response(call, grad_output, results, unit).items():
            size = results[name].abs()
            # The last term is for what cancels inside the op, as in softmax's p - 1, which no operand shows.
            summation = _MARGIN * summing * (response / unit + size) + 4 * FP32_UNIT * size.max()
            limit = rounding.result(size) + _MARGIN * response * rounding.unit / unit + summation
            budgets[name] = Budget(
                limit + rounding.step * _underflow_gain(tensors), summation, response / unit, statistics=1
            )
        return budgets

    def _response(
        self, call: Call, grad_output: Tensor | None, results: Mapping[str, Tensor], unit: float
    ) -> dict[str, Tensor]:
        generator = torch.Generator(call.input.device).manual_seed(0)

        def moved(tensor: Tensor) -> Tensor:
            return (
                torch.empty_like(tensor).bernoulli_(0.5, generator=generator).mul_(2 * unit).add_(1 - unit).mul_(tensor)
            )

        squares = {name: torch.zeros_like(value) for name, value in results.items()}
        for _ in range(_PERTURBATIONS):
            nearby = call.replace(**{operand.argument: moved(call[operand.argument]) for operand in call.operands})
            for name, value in self.reference(nearby, None if grad_output is None else moved(grad_output)).items():
                squares[name] += (value - results[name]).square()
        return {name: (total / _PERTURBATIONS).sqrt() for name, total in squares.items()}


def _underflow_gain(tensors: list[Tensor]) -> float:
    """An intermediate that underflows may then be multiplied by any operand."""
    return max(float(tensor.nan_to_num(0.0, 0.0, 0.0).abs().max()) for tensor in tensors)


def _named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        raise PeatError(f"{function!r} has no signature to read; wrap it in a function with named arguments") from None
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _has(module: nn.Module, path: str) -> bool:
    try:
        attrgetter(path)(module)
    except AttributeError:
        return False
    return True
