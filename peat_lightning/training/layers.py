"""The layers of the model that a trainer was given."""

from collections.abc import Iterable, Sequence

from torch import nn

from peat_lightning.messages import PeatError, listing, warn
from peat_lightning.ops.base import Op
from peat_lightning.ops.recognition import Layer, Skipped, recognise
from peat_lightning.ops.registry import choose_ops
from peat_lightning.selection import Names, as_names, inside, match_modules

# Wrappers that torch.compile, checkpointing and FSDP put into names. A recording is the same with or without them.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def _plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


class ModelLayers:
    def __init__(self, model: nn.Module) -> None:
        # A wrapper and the module inside it share a plain name, and the inner one comes later.
        self._modules = {_plain_name(name): module for name, module in model.named_modules() if _plain_name(name)}
        self.skipped: dict[str, str] = {}

    def choose(self, layers: Names, op: Names) -> list[Layer]:
        patterns, ops = as_names("layers", layers), choose_ops(op)
        if patterns is None:
            return self._among(list(self._modules), ops, "the model")
        matches = {pattern: inside(self._match(pattern), self._modules) for pattern in patterns}
        return self.merge(self._among(names, ops, f"layers={pattern!r}") for pattern, names in matches.items())

    def merge(self, groups: Iterable[Sequence[Layer]]) -> list[Layer]:
        """Each layer once, in the model's order."""
        chosen: dict[str, Layer] = {}
        for layer in (layer for group in groups for layer in group):
            if (other := chosen.setdefault(layer.name, layer)).op is not layer.op:
                raise PeatError(
                    f"{layer.name!r} is chosen both as {other.op.name} and as {layer.op.name}; choose one op"
                )
        return [chosen[name] for name in self._modules if name in chosen]

    def named(self, layers: Names) -> set[str]:
        """The modules that were asked for by name, not by a glob or through their container."""
        literal = [pattern for pattern in as_names("layers", layers) or () if not {"*", "?"} & set(pattern)]
        return {name for pattern in literal for name in self._match(pattern)}

    def _match(self, pattern: str) -> set[str]:
        return match_modules(_plain_name(pattern), self._modules)

    def _among(self, names: Sequence[str], ops: Sequence[Op], subject: str) -> list[Layer]:
        found = [entry for name in names if (entry := recognise(name, self._modules[name], ops))]
        layers = [entry for entry in found if isinstance(entry, Layer) and entry.op in ops]
        skipped = [entry for entry in found if isinstance(entry, Skipped) and entry.op in ops]
        if not layers and skipped:
            raise PeatError(f"{subject} has no layer that can be used: {skipped[0].name!r}: {skipped[0].reason}")
        if not layers:
            held = sorted({entry.op.name for entry in found} or {type(self._modules[name]).__name__ for name in names})
            raise PeatError(f"{subject} has no layer of the chosen ops, only {listing(held)}; change layers= or op=")
        self._report([entry for entry in skipped if entry.name not in self.skipped])
        return layers

    def _report(self, skipped: Sequence[Skipped]) -> None:
        for reason in dict.fromkeys(entry.reason for entry in skipped):
            warn(f"skipping {listing(entry.name for entry in skipped if entry.reason == reason)}: {reason}")
        self.skipped |= {entry.name: entry.reason for entry in skipped}
