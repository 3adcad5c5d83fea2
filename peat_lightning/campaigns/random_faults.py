"""`random_faults`: single transient faults, for a campaign."""

from collections.abc import Iterable, Sequence
from random import Random
from typing import Any

from torch import nn

from peat_lightning.faults.fault import Fault
from peat_lightning.faults.strike import PHASES, RESULT
from peat_lightning.faults.window import Window
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.runtime.intercept.layers import ModelLayers
from peat_lightning.runtime.intercept.recognition import Layer
from peat_lightning.support.messages import PeatError, require_choice, require_integer
from peat_lightning.support.selection import Names, as_names


def random_faults(
    model: nn.Module,
    count: int,
    *,
    steps: int | Iterable[int],
    bits: int | Iterable[int] = 32,
    phases: str | Sequence[str] = PHASES,
    layers: Names = None,
    op: Names = None,
    seed: int = 0,
) -> list[Fault]:
    """Each flips one bit of one element of a layer's result, in one step. A larger `count` begins with the same faults.

    Args:
        model: The module that the trainer will get, for its layers' names.
        count: How many to draw. Each pair of a layer and a phase is as likely as any other.
        steps: The steps to draw from. A number stands for all below it.
        bits: The bits to draw from, where 0 is the least significant. A number stands for all below it.
        phases: Any of `fwd`, `input_grad` and `weight_grad`.
        layers: Globs over module names. The default is every layer.
        op: Op names, or `"all"`. The default is convolutions, linear layers and norms.
        seed: Decides the draws.
    """
    if not isinstance(model, nn.Module):
        raise PeatError(f"model is a {type(model).__name__}; give the module that is trained")
    for phase in (phases := as_names("phases", phases) or PHASES):
        require_choice("phases", phase, PHASES)
    targets = [target for target in ModelLayers(model).choose(layers, op) if isinstance(target, Layer)]
    sites = [(target, phase) for target in targets for phase in phases if _has_phase(target, phase)]
    if not sites:
        raise PeatError(f"no chosen layer has phases={list(phases)}; unfreeze a weight, or choose other layers")
    random, step_pool, bit_pool = Random(require_integer("seed", seed, 0)), _pool("steps", steps), _pool("bits", bits)

    def draw() -> Fault:
        (layer, phase), step, bit = random.choice(sites), random.choice(step_pool), random.choice(bit_pool)
        where: dict[str, Any] = {"layers": layer.name, "op": op and layer.op.name, "phase": phase, "operand": RESULT}
        return Fault("bitflip", bit=bit, window=Window.steps(step, step + 1), **where)

    return [draw() for _ in range(require_integer("count", count, 1))]


def _has_phase(layer: Layer, phase: str) -> bool:
    weights = [layer.weight] if isinstance(layer.op, BuiltinOp) else layer.module.parameters()
    return phase != "weight_grad" or any(weight is not None and weight.requires_grad for weight in weights)


def _pool(name: str, given: int | Iterable[int]) -> Sequence[int]:
    if not isinstance(given, Iterable):
        return range(require_integer(name, given, 1))
    if not (pool := [require_integer(name, value, 0) for value in given]):
        raise PeatError(f"{name}={given!r} is empty; give a number, or some to draw from")
    return pool
