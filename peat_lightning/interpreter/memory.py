"""Loads, stores and atomics in the interpreter. One outside the launch's tensors is noted, and left undone."""

import inspect
from collections.abc import Mapping, Sequence
from traceback import walk_stack
from typing import Any

import numpy as np
import triton.language as tl
from torch import Tensor
from triton.runtime.interpreter import TensorHandle

from peat_lightning.interpreter.arithmetic import Builder, numpy_dtype, rounded
from peat_lightning.interpreter.launches import Launches, Uninterpretable
from peat_lightning.support.deadline import require_time
from peat_lightning.support.torch_names import in_backward_pass

#: A program that polls memory this often waits for another, which the interpreter only runs afterwards.
_MOST_POLLS = 5000
#: Integers have no NaN. This fits each of their types, and is too small to make a loop endless.
_INTEGER_POISON = 77


class CheckedBuilder(Builder):
    def __init__(self, launches: Launches) -> None:
        super().__init__()
        self._launches, self._polls = launches, 0
        #: The first and the last address of each argument's storage. None once a pointer may come from anywhere.
        self._storages: list[tuple[int, int, str]] | None = None

    def begin(self, arguments: Mapping[str, Sequence[Tensor]], grid: Sequence[int]) -> None:
        storages = [(tensor.untyped_storage(), name) for name, tensors in arguments.items() for tensor in tensors]
        self._storages = [
            (storage.data_ptr(), storage.data_ptr() + storage.nbytes(), name) for storage, name in storages
        ]
        self.set_grid_dim(*grid)

    def set_grid_idx(self, x: int, y: int, z: int) -> None:
        self._launches.programs += 1
        self._polls, self.grid_idx = 0, (x, y, z)

    def create_int_to_ptr(self, src: Any, dst_type: Any) -> Any:
        self._storages = None
        return self.create_bitcast(src, dst_type)

    def create_dot(self, a: Any, b: Any, d: Any, input_precision: Any, max_num_imprecise_acc: Any) -> Any:
        if self._launches.launch.ieee and input_precision.name == "TF32":
            return super().create_dot(a, b, d, None, max_num_imprecise_acc)
        self._launches.has_tf32 |= a.dtype.is_fp32() and input_precision.name == "TF32"
        return super().create_dot(a, b, d, input_precision, max_num_imprecise_acc)

    def create_masked_load(
        self, ptrs: Any, mask: Any, other: Any, cache_modifier: Any, eviction_policy: Any, is_volatile: bool
    ) -> Any:
        self._poll(is_volatile)
        other = self._undefined(ptrs) if other is None and not mask.data.all() else other
        return super().create_masked_load(ptrs, self._inside(ptrs, mask, "reads"), other, None, None, False)

    def create_masked_store(self, ptrs: Any, value: Any, mask: Any, *_: Any) -> Any:
        return super().create_masked_store(ptrs, value, self._inside(ptrs, mask, "writes"), None, None)

    def create_atomic_cas(self, ptr: Any, cmp: Any, val: Any, sem: Any, scope: Any) -> Any:
        self._poll(True)
        is_inside = self._inside(ptr, TensorHandle(np.ones(ptr.data.shape, bool), tl.int1), "writes").data.all()
        return super().create_atomic_cas(ptr, cmp, val, sem, scope) if is_inside else cmp

    def create_atomic_rmw(self, rmwOp: Any, ptr: Any, val: Any, mask: Any, sem: Any, scope: Any) -> Any:
        self._poll(ptr.data.size == 1 and not val.dtype.is_floating() and not val.data.any())
        mask = self._inside(ptr, mask, "writes")
        if val.dtype.is_floating() and val.dtype.primitive_bitwidth == 16:
            return self._added(ptr, val, mask.data)
        return super().create_atomic_rmw(rmwOp, ptr, val, mask, sem, scope)

    def _added(self, pointers: Any, values: Any, waiting: Any) -> Any:
        """Terms for one address take turns, and each sum is rounded."""
        before = np.zeros(pointers.data.shape, numpy_dtype(values.dtype))
        while waiting.any():
            places, turn = np.flatnonzero(waiting), np.zeros(waiting.shape, bool)
            turn.flat[places[np.unique(pointers.data.flat[places], return_index=True)[1]]] = True
            old = super().create_masked_load(pointers, TensorHandle(turn, tl.int1), None, None, None, False)
            self.create_masked_store(pointers, self.create_fadd(old, values), TensorHandle(turn, tl.int1))
            before, waiting = np.where(turn, old.data, before), waiting & ~turn
        return TensorHandle(before, values.dtype)

    def _undefined(self, pointers: Any) -> Any:
        """What a masked load with no `other=` gives. None stands for zeros, as most GPUs give them today."""
        if not (place := self._place(unless_padded=True)):
            return None
        self._launches.undefined.add(place)
        kind = pointers.get_element_ty()
        poison = np.full(pointers.data.shape, np.nan if kind.is_floating() else _INTEGER_POISON)
        return rounded(poison, kind) if place in self._launches.poisoned else None

    def _place(self, *, unless_padded: bool = False) -> str | None:
        """The kernel's line. Triton pads a block pointer's load with zeros, and most libraries count on that."""
        files = {code.co_filename for code in self._launches.lines}
        for frame, line in walk_stack(inspect.currentframe()):
            if frame.f_code.co_filename in files:
                return f"{frame.f_code.co_filename}:{line}"
            # Triton's interpreter drops an `other=` that is a single zero, since that tensor is false.
            if unless_padded and (frame.f_locals.get("boundary_check") or frame.f_locals.get("other") is not None):
                return None
        return "the kernel"

    def _poll(self, is_poll: bool) -> None:
        self._polls += bool(is_poll)
        if self._polls > _MOST_POLLS:
            raise Uninterpretable("one of its programs waits for another, and the interpreter runs one at a time")

    def _inside(self, pointers: Any, mask: Any, verb: str) -> Any:
        """The mask, less the lanes that lie outside every storage."""
        require_time()
        addresses, size = pointers.data, max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        used = addresses if mask.data.all() else addresses[np.broadcast_to(mask.data, addresses.shape)]
        if self._storages is None or not used.size:
            return mask
        low, high = int(used.min()), int(used.max()) + size
        if any(start <= low and high <= end for start, end, _ in self._storages):
            return mask
        inside = np.zeros(addresses.shape, bool)
        for start, end, _ in self._storages:
            inside |= (addresses >= start) & (addresses + np.uint64(size) <= end)
        if (strays := addresses[mask.data & ~inside]).size:
            self._note(int(strays.flat[0]), verb)
        return TensorHandle(mask.data & inside, tl.int1)

    def _note(self, address: int, verb: str) -> None:
        place = self._place()
        nearest = min(
            self._storages or [(0, 0, "")], key=lambda span: min(abs(address - span[0]), abs(address - span[1]))
        )
        side = "before the start" if address < nearest[0] else "past the end"
        if not any(known.startswith(f"{place} {verb}") for known in self._launches.strays):
            message = f"{place} {verb} outside its tensors, probably {side} of {nearest[2]}, in program {self.grid_idx}"
            self._launches.strays[message] = in_backward_pass()
