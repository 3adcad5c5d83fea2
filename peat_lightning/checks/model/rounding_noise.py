"""Moves the result of each op that rounds by about one rounding. How far that carries is a limit."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from peat_lightning.checks.model.calling import tables_in
from peat_lightning.checks.training.trace import Noise
from peat_lightning.checks.training.watching.rounding_noise import NoiseInjector
from peat_lightning.support.tensors import is_plain
from peat_lightning.support.torch_names import (
    DispatchMode,
    OpOverload,
    storage_address,
    tree_leaves,
    written_parameters,
)

#: Any other op only moves or picks values, and code may rely on those staying equal.
_ROUNDS = re.compile(
    r"_?(add|sub|rsub|mul|div|sum|mean|cumsum|pow|r?sqrt|exp|log|tanh|sigmoid|gelu|silu|softplus)_?(_backward)?$"
    r"|.*(mm|convolution|norm|softmax|attention|rnn_layer|fft)"
)
#: A table of positions is worked out from large angles, and no two ways to do that round alike.
_OF_ANGLES = {"sin": 0, "cos": 0, "polar": 1}


@cache
def name_of(op: OpOverload) -> str:
    return op.overloadpacket.__name__


def plain_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if is_plain(leaf) and leaf.numel()]


class RoundingNoiseMode(DispatchMode):
    """Masks and positions are left alone. So only what comes from the weights or from `sources` is moved."""

    def __init__(
        self,
        model: nn.Module,
        sources: Iterable[Any],
        noise: Noise | None,
        table_step: float = 0,
        tables: Iterable[Tensor] | None = None,
    ) -> None:
        """`table_step` is how coarsely its tables may have been rounded. `tables` says which, if not the usual."""
        super().__init__()
        self._tables = (
            {id(table) for table in (tables_in(model) if tables is None else tables)} if noise and table_step else set()
        )
        self._coarse = NoiseInjector(Noise(noise.seed if noise else 0, least_step=table_step))
        self._injector = noise and NoiseInjector(noise)
        self._live = {
            storage_address(t) for t in plain_tensors([*model.parameters(), *sources]) if t.is_floating_point()
        }

    def is_live(self, tensor: Tensor) -> bool:
        return storage_address(tensor) in self._live

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = name_of(op), plain_tensors((args, kwargs))
        is_live = any(map(self.is_live, given)) and not name.startswith("new_") and not name.endswith("_like")
        if self._injector and name in _OF_ANGLES and args[_OF_ANGLES[name]].is_floating_point():
            args = tuple(
                self._injector.moved(argument) if i == _OF_ANGLES[name] else argument for i, argument in enumerate(args)
            )
        if self._tables and not written_parameters(op):
            args = tuple(
                self._coarse.moved(argument) if id(argument) in self._tables else argument for argument in args
            )
        returned = op(*args, **kwargs or {})
        results = plain_tensors(returned)
        for tensor in () if op.is_view else results:
            is_real = tensor.is_floating_point() or tensor.is_complex()
            (self._live.add if is_live and is_real else self._live.discard)(storage_address(tensor))
        narrows = name == "_to_copy" and results and given and results[0].itemsize < given[0].itemsize
        if self._injector and is_live and (narrows or _ROUNDS.match(name)):
            for tensor in results if "backward" in name else results[:1]:
                tensor.copy_(self._injector.moved(tensor)) if tensor.is_floating_point() else None
        self.after(op, given, results, is_live=is_live)
        return returned

    def after(self, op: OpOverload, given: list[Tensor], results: list[Tensor], *, is_live: bool) -> None: ...


def finite(tensor: Tensor) -> Tensor:
    """In FP32 or wider. A masked score counts as 0, and a NaN stays one."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    tensor = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
    return tensor.masked_fill(tensor.abs() > 1e30, 0)
