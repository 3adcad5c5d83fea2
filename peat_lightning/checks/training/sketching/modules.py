"""Each module's settings, and a few sums of what enters and leaves it in the first step. They place a difference."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from peat_lightning.checks.training.trace import ModuleRecord
from peat_lightning.support.code import is_installed
from peat_lightning.support.tensors import in_fp64, is_plain, is_real
from peat_lightning.support.torch_names import in_backward_pass, plain_prefix

_COLUMNS = 8


def _columns(value: Any) -> Tensor | None:
    value = value[0] if isinstance(value, tuple) and value else value
    if not (is_plain(value) and is_real(value) and value.dim() and value.numel()):
        return None
    chosen = value.detach()[..., :: value.shape[-1] // _COLUMNS or 1][..., :_COLUMNS]
    return chosen.reshape(-1, chosen.shape[-1]).clone()


def _sums(rows: Tensor) -> list[float]:
    """They do not depend on the rows' order, or on how those are split."""
    return torch.cat([in_fp64(rows).sum(0), in_fp64(rows).square().sum(0)]).tolist()


def _settings(module: nn.Module) -> dict[str, float]:
    """An adapter keeps its scale in a dict, by its name."""
    public = {key: value for key, value in vars(module).items() if not key.startswith("_")}
    tables = ((key, table) for key, table in public.items() if type(table) is dict and len(table) <= _COLUMNS)
    inner = {f"{key}[{name!r}]": value for key, table in tables for name, value in table.items() if type(name) is str}
    return {key: float(value) for key, value in (public | inner).items() if type(value) in (int, float)}


def added(first: list[float], second: list[float]) -> list[float]:
    return [one + other for one, other in zip(first, second, strict=True)] if len(first) == len(second) else second


@dataclass
class _Rows:
    """A row that has no gradient in any module is padding, in which attention back ends differ."""

    used: Tensor | None = None
    calls: list[tuple[ModuleRecord, Tensor | None, Tensor]] = field(default_factory=list)

    def note(self, gradient: Tensor | None) -> None:
        if is_plain(gradient):
            used = gradient.any(-1).reshape(-1)
            self.used = used if self.used is None else self.used | used.to(self.used.device)


class Modules:
    def __init__(self, records: dict[str, ModuleRecord]) -> None:
        self._records, self._known = records, dict[nn.Module, tuple[str, ModuleRecord]]()
        #: By a pass and a number of rows. Passes overlap in a pipeline.
        self._waiting: dict[tuple[int, int], _Rows] = defaultdict(_Rows)
        self._pass = 0

    def begin_pass(self) -> None:
        self._pass += 1

    def meet(self, root: nn.Module) -> None:
        for path, module in root.named_modules():
            name = plain_prefix(path).rstrip(".")
            record = ModuleRecord(
                type(module).__name__, _settings(module), is_installed=is_installed(type(module).__module__)
            )
            self._known.setdefault(module, (name, record))

    def entering(self, args: Any) -> Tensor | None:
        """Before the call, which may write over it."""
        return _columns(args)

    def leaving(self, module: nn.Module, entered: Tensor | None, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) and output else output
        if module not in self._known or (left := _columns(first)) is None:
            return
        record, rows = self._records.setdefault(*self._known[module]), self._waiting[self._pass, len(left)]
        if first.requires_grad:
            first.register_hook(rows.note)
        if record is self._known[module][1] and not in_backward_pass():  # a wrapper shares its module's name
            rows.calls.append((record, entered if entered is not None and len(entered) == len(left) else None, left))

    def add_up(self) -> None:
        for key, rows in [item for item in self._waiting.items() if item[1].used is not None]:
            del self._waiting[key]
            for record, entered, left in rows.calls:
                used = left[rows.used.to(left.device)]  # type: ignore[union-attr]
                record.rows, record.output = record.rows + len(used), added(record.output, _sums(used))
                if entered is not None:
                    record.input = added(record.input, _sums(entered[rows.used.to(entered.device)]))  # type: ignore[union-attr]
