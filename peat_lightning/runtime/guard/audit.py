"""Audits the device. In an audited step each product, norm and softmax runs twice, and the first result is used."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from peat_lightning.runtime.guard import naming
from peat_lightning.runtime.guard.naming import IncidentCause, Names
from peat_lightning.step.kernels import around_kernels
from peat_lightning.support import torch_names as names
from peat_lightning.support.tensors import is_plain, same_bits

#: A schema does not always admit a side effect, as BatchNorm's does not. So these are listed as free of any.
_PURE = """mm mm.out addmm addmm.out bmm bmm.out baddbmm convolution native_layer_norm native_layer_norm_backward
native_group_norm native_group_norm_backward _softmax _softmax_backward_data _log_softmax _log_softmax_backward_data
convolution_backward native_batch_norm_backward _scaled_dot_product_flash_attention_for_cpu
_scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_flash_attention
_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention""".split()  # noqa: SIM905
#: On a GPU these may sum by atomics, in another order each time.
_ATOMIC = ("convolution_backward", "native_batch_norm_backward")
#: If two results differ, the op runs this many times more. The device is blamed only if all but one agree.
_MORE_RUNS = 4


@cache
def _audited_ops() -> list[names.OpOverload]:
    parts = (name.partition(".") for name in _PURE)
    return [getattr(getattr(torch.ops.aten, op), overload or "default") for op, _, overload in parts]


class _ThreadState(threading.local):
    is_inside = False


class Auditor:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._thread, self._state = model, 0, _ThreadState()
        self._nondeterministic: set[names.OpOverload] = set()
        self._first: IncidentCause | None = None
        #: Whether another thread of the user's runs these ops. The dispatcher cannot safely be changed under it.
        self.is_shared = False

    def auditing(self) -> AbstractContextManager[None]:
        self._thread = threading.get_ident()
        return around_kernels(_audited_ops(), self._twice)

    def take_finding(self) -> IncidentCause | None:
        finding, self._first = self._first, None
        return finding

    def _twice(self, op: names.OpOverload, kernel: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._state.is_inside:  # one kernel is made of others
            return kernel(*args, **kwargs)
        if threading.get_ident() != self._thread and not names.in_backward_pass():
            self.is_shared |= any(thread.ident == threading.get_ident() for thread in threading.enumerate())
            return kernel(*args, **kwargs)
        self._state.is_inside = True
        try:
            is_wanted = op not in self._nondeterministic and _is_repeatable(op, args, kwargs)
            result = kernel(*args, **kwargs)
            if is_wanted:
                self._compare(op, result, lambda: kernel(*args, **_with_new_output(kwargs)))
            return result
        finally:
            self._state.is_inside = False

    def _compare(self, op: names.OpOverload, first: Any, again: Callable[[], Any]) -> None:
        try:
            if _is_same(op, first, second := again()):
                return
            later = again()
            is_repeatable = all(_is_same(op, later, again()) for _ in range(_MORE_RUNS - 1))
            is_repeatable &= _is_same(op, later, first) or _is_same(op, later, second)
        except torch.OutOfMemoryError:  # the run itself has what it needs
            return
        if is_repeatable:
            self._first = self._first or self._finding(names.name_of(op).strip("_"))
        else:
            self._nondeterministic.add(op)

    def _finding(self, op: str) -> IncidentCause:
        known = Names(self._model)
        if names.in_backward_pass() and not torch.is_grad_enabled():
            return naming.audited(_nearest_layer(names.running_node(), known), op, "backward")
        layer = next((known.modules[module] for module in names.running_modules() if module in known.modules), None)
        return naming.audited(layer, op, "forward")


def _is_repeatable(op: names.OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    tensors, given = [arg for arg in args if isinstance(arg, Tensor)], names.arguments_of(op, args, kwargs)
    if not tensors or not all(map(is_plain, tensors)) or given.get("dropout_p"):
        return False
    out = kwargs.get("out")
    if out is not None and (out.storage_offset() or names.storage_address(out) in map(names.storage_address, tensors)):
        return False
    device = tensors[0].device
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False
    is_atomic = names.name_of(op) in _ATOMIC or given.get("transposed")
    return device.type == "cpu" or not is_atomic or torch.are_deterministic_algorithms_enabled()


def _with_new_output(kwargs: dict[str, Any]) -> dict[str, Any]:
    out = kwargs.get("out")
    return kwargs if out is None else kwargs | {"out": out.new_empty_strided(out.shape, out.stride())}


def _is_same(op: names.OpOverload, first: Any, second: Any) -> bool:
    """A GPU's attention pads its other results with whatever was in memory."""
    count = 1 if "attention" in names.name_of(op) and "backward" not in names.name_of(op) else None
    pairs = list(zip(names.tree_leaves(first), names.tree_leaves(second), strict=True))[:count]
    return all(same_bits(one, other) for one, other in pairs if is_plain(one))


def _nearest_layer(node: Any, known: Names) -> str | None:
    """That of the weight which this node's gradient reaches at once, past a cast and a transposition."""
    waiting = deque([(node, 0)] if node else [])
    while waiting:
        node, depth = waiting.popleft()
        if (layer := known.of_owner(getattr(node, "variable", None))) is not None:  # type: ignore[arg-type]
            return layer
        waiting += [(following, depth + 1) for following, _ in node.next_functions if following and depth < 3]
    return None
