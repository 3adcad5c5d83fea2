"""Chooses the precisions in which a port is compared with its original, and the form in which it runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from peat_lightning.checks.model.calling import HALF, half_dtype_of, in_eval_mode, placed, tables_in
from peat_lightning.checks.model.model_pair import is_compiled
from peat_lightning.checks.model.port.comparison import Batch, PortComparison
from peat_lightning.step.patching import replaced_item
from peat_lightning.step.snapshot import Copies
from peat_lightning.support.messages import PeatError
from peat_lightning.support.torch_names import as_written, copy_gradient_hooks, unwatched, without_autocast
from peat_lightning.verdict.verdict import Verdict


def check_port(original: nn.Module, port: nn.Module, batch: Batch, device: torch.device) -> Verdict:
    """First in FP32 and as it is written, where a mistake shows best. Then as it really runs."""
    half = half_dtype_of(port) or half_dtype_of(original)
    # A cast of a whole model rounds its tables too, and widening does not bring them back.
    tables = (table.dtype for model in (original, port) for table in tables_in(model) if table.dtype in HALF)
    table_step = max((torch.finfo(dtype).eps for dtype in tables), default=0.0)

    def compared(*, widens: bool, seals: bool = False) -> tuple[Verdict | None, bool]:
        """Also whether the port has weights whose values the original lacks."""
        with _copies(original, port, device, widens=widens, seals=seals) as models:
            comparison = PortComparison(models, placed(batch, device, widens=widens), device, table_step)
            verdict = comparison.verdict(may_raise=bool(half and widens))
            return verdict, bool(half and not verdict and comparison.has_other_weights)

    with torch.no_grad(), without_autocast():
        with as_written():
            verdict, has_other_weights = compared(widens=True)
            if half and (verdict or verdict is None or has_other_weights):
                narrow, name = compared(widens=False)[0], str(half).removeprefix("torch.")
                assert narrow is not None
                # A weight that was folded in half precision has been rounded once more, which FP32 would show.
                verdict = (
                    _and_then(verdict, narrow, f"in {name}")
                    if verdict
                    else narrow
                    if narrow or verdict is None
                    else verdict
                )
        assert verdict is not None
        if verdict and any(map(is_compiled, port.modules())):
            compiled = compared(widens=False, seals=True)[0]
            assert compiled is not None
            verdict = _and_then(verdict, compiled, "compiled, for its outputs alone")
    return verdict


def _and_then(first: Verdict, second: Verdict, how: str) -> Verdict:
    if second.status == "fail":
        return replace(second, title=f"{how.partition(',')[0]}, {second.title}")
    coverage = first.coverage
    if second:
        return replace(first, coverage=replace(coverage, scope=(*coverage.scope, f"again {how}")))
    return replace(
        first, coverage=replace(coverage, left_out=(*coverage.left_out, f"how it runs {how} (lost in rounding)"))
    )


@contextmanager
def _copies(
    original: nn.Module, port: nn.Module, device: torch.device, *, widens: bool, seals: bool
) -> Iterator[list[nn.Module]]:
    """Both get weights of the narrower dtype. A port around a runtime cannot be copied, and is only called."""
    with ExitStack() as undo:
        try:
            models = [_copy(original, device), _Sealed(port, undo) if seals else _copy(port, device)]
        except PeatError:
            models = [_copy(original, device), _Sealed(port, undo)]
        if half := half_dtype_of(port) or half_dtype_of(original):
            for weight in (
                tensor for model in models if not half_dtype_of(model) for tensor in model.state_dict().values()
            ):
                weight.copy_(weight.to(half)) if weight.is_floating_point() else None
        yield [model.float() if widens and half_dtype_of(model) else model for model in models]


def _copy(model: nn.Module, device: torch.device) -> nn.Module:
    copy = in_eval_mode(model, device, widens=False)
    for parameter, copied in zip(model.parameters(), copy.parameters(), strict=True):
        copy_gradient_hooks(parameter, copied)
    return copy


class _Sealed(nn.Module):
    """The user's own port, whose mode and buffers are put back."""

    def __init__(self, port: nn.Module, undo: ExitStack) -> None:
        super().__init__()
        self.call = port.__call__
        undo.callback(Copies(port.buffers(), float("inf")).put_back)
        for part in port.modules():
            undo.enter_context(replaced_item(vars(part), "training", False))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), unwatched():
            return self.call(*args, **kwargs)
