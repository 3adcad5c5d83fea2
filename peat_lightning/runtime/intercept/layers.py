"""The layers of the model that is trained, and which of them are chosen."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import nn

from peat_lightning.ops.builtin.attention import Attention
from peat_lightning.ops.op import Op
from peat_lightning.ops.registry import RegisteredFunction, choose_ops
from peat_lightning.runtime.intercept.function_calls import FunctionCalls, find_holders
from peat_lightning.runtime.intercept.recognition import Layer, Skipped, recognise
from peat_lightning.step.distributed import shape_of
from peat_lightning.support.messages import PeatError, listing, warn
from peat_lightning.support.selection import Names, as_names, inside, match_modules
from peat_lightning.support.torch_names import plain_name

#: What a callback attaches to.
Target = Layer | FunctionCalls


class ModelLayers:
    def __init__(self, model: nn.Module) -> None:
        # A wrapper and the module inside it share a plain name, and the inner one comes later.
        self._modules = {plain_name(name): module for name, module in model.named_modules()}
        self._model = self._modules.pop("")
        self._modules.setdefault(type(self._model).__name__, self._model)  # it has no name but its class's
        self.skipped: dict[str, str] = {}

    @property
    def names(self) -> list[str]:
        return list(self._modules)

    def choose(self, layers: Names, op: Names) -> list[Target]:
        patterns, ops, named = as_names("layers", layers), choose_ops(op), as_names("op", op) or ()
        if patterns is None:
            return self._among(self.names, ops, named, "the model")
        matches = {pattern: inside(self._match(pattern), self._modules) for pattern in patterns}
        return self.merge(self._among(names, ops, named, f"layers={pattern!r}") for pattern, names in matches.items())

    def merge(self, groups: Iterable[Sequence[Target]]) -> list[Target]:
        """Each layer once, in the model's order, and then each function."""
        layers: dict[str, Layer] = {}
        functions: dict[Op, FunctionCalls] = {}
        for target in (target for group in groups for target in group):
            if isinstance(target, FunctionCalls):
                functions[target.op] = replace(target, chosen=target.chosen | functions.get(target.op, target).chosen)
            elif (other := layers.setdefault(target.name, target)).op is not target.op:
                raise PeatError(f"{target.name!r} is chosen both as {other.op.name} and as {target.op.name}; keep one")
        return [*(layers[name] for name in self._modules if name in layers), *functions.values()]

    def named(self, layers: Names) -> set[str]:
        """The modules that were asked for by name, not by a glob or through their container."""
        literal = [pattern for pattern in as_names("layers", layers) or () if not {"*", "?"} & set(pattern)]
        return {name for pattern in literal for name in self._match(pattern)}

    def coverage(self, targets: Sequence[Target]) -> tuple[float, dict[str, int]]:
        """The share of the parameters that these layers hold, and how many each other class has.

        A tied weight counts in each of its modules.
        """
        covered = set()
        for layer in (t for t in targets if isinstance(t, Layer) and not isinstance(t.op, Attention)):
            paths = layer.formula.parameters if layer.formula else ()
            covered |= {layer.module, *(layer.module.get_submodule(path.rpartition(".")[0]) for path in paths)}
            covered |= set(getattr(layer.module, "parametrizations", nn.Module()).modules())
        counts: Counter[str | None] = Counter()
        for module in self._model.modules():
            count = sum(math.prod(shape_of(p)) for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p))
            counts[None if module in covered else type(module).__name__] += count
        total = counts.total()
        return counts[None] / total if total else 1.0, {name: n for name, n in counts.most_common() if name and n}

    def _match(self, pattern: str) -> set[str]:
        return match_modules(plain_name(pattern), self._modules)

    def _among(self, names: Sequence[str], ops: Sequence[Op], named: Sequence[str], subject: str) -> list[Target]:
        found = [entry for name in names if (entry := recognise(name, self._modules[name], ops))]
        layers = [entry for entry in found if isinstance(entry, Layer) and entry.op in ops]
        skipped = [entry for entry in found if isinstance(entry, Skipped) and entry.op in ops]
        functions = [self._calls_of(op, names, op.name in named) for op in ops if isinstance(op, RegisteredFunction)]
        if not layers and not functions:
            if skipped:
                raise PeatError(f"{subject} has no layer that can be used: {skipped[0].name!r}: {skipped[0].reason}")
            held = sorted({entry.op.name for entry in found} or {type(self._modules[name]).__name__ for name in names})
            raise PeatError(f"{subject} has no layer of the chosen ops, only {listing(held)}; change layers= or op=")
        self._report([entry for entry in skipped if entry.name not in self.skipped])
        return [*layers, *functions]

    def _calls_of(self, op: RegisteredFunction, callers: Sequence[str], is_expected: bool) -> FunctionCalls:
        names = {id(module): name for name, module in self._modules.items()}
        holders = find_holders(op, self._model)
        if is_expected and not holders:
            raise PeatError(
                f"the calls of {op.name} cannot be seen, since no module or layer has a name for it; "
                "register a function that the model calls by its name, or the class of the module that calls it"
            )
        return FunctionCalls(op, frozenset(callers), names, self._model, holders, is_expected)

    def _report(self, skipped: Sequence[Skipped]) -> None:
        for reason in dict.fromkeys(entry.reason for entry in skipped):
            warn(f"skipping {listing(entry.name for entry in skipped if entry.reason == reason)}: {reason}")
        self.skipped |= {entry.name: entry.reason for entry in skipped}
