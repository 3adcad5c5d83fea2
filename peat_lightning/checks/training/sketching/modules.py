"""Each module's settings, and a few sums of what enters and leaves it in the first step. They place a difference."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from peat_lightning.checks.training.trace import ModuleRecord
from peat_lightning.support.tensors import in_fp64, is_plain, is_real
from peat_lightning.support.torch_names import plain_name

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


def added(first: list[float], second: list[float]) -> list[float]:
    return [one + other for one, other in zip(first, second, strict=True)] if len(first) == len(second) else second


class Modules:
    def __init__(self, records: dict[str, ModuleRecord]) -> None:
        self._records, self._known = records, dict[nn.Module, tuple[str, ModuleRecord]]()

    def meet(self, root: nn.Module) -> None:
        for path, module in root.named_modules():
            name = plain_name(f"{path}.").removeprefix("_forward_module.").removeprefix("module.").strip(".")
            numbers = ((key, value) for key, value in vars(module).items() if type(value) in (int, float))
            settings = {key: float(value) for key, value in numbers if not key.startswith("_")}
            self._known.setdefault(module, (name, ModuleRecord(type(module).__name__, settings)))

    def entering(self, args: Any) -> Tensor | None:
        """Before the call, which may write over it."""
        return _columns(args)

    def leaving(self, module: nn.Module, entered: Tensor | None, output: Any) -> None:
        if module in self._known:
            record = self._records.setdefault(*self._known[module])
            first = output[0] if isinstance(output, tuple) and output else output
            if record is self._known[module][1] and (left := _columns(first)) is not None and first.requires_grad:
                first.register_hook(partial(self._note, record, entered, left))

    def _note(self, record: ModuleRecord, entered: Tensor | None, left: Tensor, gradient: Tensor | None) -> None:
        """A row with no gradient is padding, in which attention back ends differ."""
        if gradient is not None and is_plain(gradient):
            used = gradient.any(-1).reshape(-1)
            record.rows, record.output = record.rows + int(used.sum()), added(record.output, _sums(left[used]))
            if entered is not None and len(entered) == len(left):
                record.input = added(record.input, _sums(entered[used]))
