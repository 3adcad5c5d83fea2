"""Tapes the reference's own run, in its own dtypes: they say where rounding is allowed."""

import itertools
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel

from peat_lightning.budgets.taped.calls import Loss, OpKind, TapedCall, absorbs, kind_of, loss_of, only_moves
from peat_lightning.budgets.taped.decompositions import decomposition
from peat_lightning.budgets.taped.loops import SparseGradient, as_clone, patch_from
from peat_lightning.budgets.taped.memory import Place, leaves, mapped, rounds, wide, working_in
from peat_lightning.budgets.taped.pieces import MATRIX_PRODUCTS, on_changed, pieces_of, some_rows
from peat_lightning.step.patching import replaced
from peat_lightning.step.state import has_drawn_since, isolated_rng, random_state
from peat_lightning.support import torch_names
from peat_lightning.support.deadline import require_time
from peat_lightning.support.messages import PeatError, one_line, without_warnings
from peat_lightning.support.tensors import fp64_device, in_fp64
from peat_lightning.support.torch_names import DispatchMode, OpOverload, name_of, storage_address, written_parameters

UNWRITTEN = frozenset(["empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"])
#: A storage of more elements is copied only if the reference writes to it.
LARGE_STORAGE = 2**16
_PINNING_BYTES = 2**16
_SAMPLED = (torch.float32, torch.float16, torch.bfloat16)


class Unreplayable(PeatError):
    """The reference has no FP64 answer."""


def not_in_fp64(op: OpOverload, reason: str) -> Unreplayable:
    problem = f"the reference calls {name_of(op)}, which cannot run in FP64 ({reason})"
    return Unreplayable(f"{problem}; write that step in plain PyTorch ops")


class Tape(DispatchMode):
    """The calls of one run and the storages that it started from. It keeps no other tensor alive."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        """With no `dtype`, what each call loses is not measured, and the tape gives only the answer."""
        super().__init__()
        self.dtype = dtype
        self.calls: list[TapedCall] = []
        self.constants: dict[int, Tensor] = {}
        #: The storages that the reference's own ops returned, as against their insides.
        self.outermost: set[int] = set()
        #: The first line that took floats out of torch as a list or an array.
        self.untaped: str | None = None
        self._home = cache(fp64_device)
        self._storages: dict[int, tuple[int, StorageWeakRef]] = {}
        self._numbers, self._recent = itertools.count(), deque[int]()
        self._borrowed: set[int] = set()
        self._depth, self._has_mkldnn = 0, bool(torch.backends.mkldnn.enabled)
        #: The storages that depend on a floating input, and the op that the reference itself is calling.
        self._from_data: set[int] = set()
        self._outer = ""
        self._patch: SparseGradient | None = None

    def record(self, run: Callable[[], dict[str, Tensor]]) -> tuple[dict[str, Tensor], dict[str, Place]]:
        to_list, to_array = (
            replaced(Tensor, n, partialmethod(_noting, self, getattr(Tensor, n))) for n in ("tolist", "numpy")
        )
        with _plain_ops(), to_list, to_array, self:
            results = run()
        results = {name: result.detach().to_dense() for name, result in results.items()}
        places = {name: self._place(result) for name, result in results.items()}
        self._storages.clear()
        self._patch = None
        return results, places

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        require_time()
        kwargs = kwargs or {}
        tensors = leaves(Tensor, (args, kwargs))
        _require_dense(op, tensors)
        self._outer = self._outer if self._depth else name_of(op)
        patch, self._patch = self._patch, None
        if patch and patch.is_added_by(op, args, kwargs):
            with self._inside():
                result = patch.added_to(args[0])
        elif (result := self._opened(op, args, kwargs, tensors)) is NotImplemented:
            result = self._taped(op, args, kwargs, tensors)
        self._patch = patch_from(op, args, result, patch)
        if not self._depth and not op.is_view:
            self.outermost.update(self._place(tensor).storage for tensor in leaves(Tensor, result))
        return result

    @contextmanager
    def _inside(self) -> Iterator[None]:
        """Tapes the simpler ops that stand for the one that is being called."""
        self._depth += 1
        try:
            with self:
                yield
        finally:
            self._depth -= 1

    def _opened(self, op: OpOverload, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        # Below a mode nothing resolves a lazy conjugate, which a decomposition may make.
        function = op.decompose if any(tensor.is_complex() for tensor in tensors) else decomposition(op)
        try:
            with self._inside():
                result = function(*args, **kwargs)
                if function == op.decompose or written_parameters(op) or result is NotImplemented:
                    return result
                return _unaliased(result, tensors)
        except Unreplayable:
            raise
        except Exception:
            if name_of(op).startswith("_foreach_"):  # it may have changed some of its tensors already
                raise
            return NotImplemented  # the op itself takes these arguments, or says what is wrong with them

    def _taped(self, op: OpOverload, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        name = name_of(op)
        if torch.Tag.nondeterministic_seeded in op.tags and _draws(op, args, kwargs):
            remedy = "pass the mask or the noise as an argument, or turn dropout off"
            raise Unreplayable(f"the reference draws random numbers, in {name}; {remedy}")
        if name == "lift_fresh":
            return self._literal(args[0])
        if op.is_view or torch.Tag.inplace_view in op.tags:
            for tensor in tensors:
                self._place(tensor)
            return op(*args, **kwargs)
        arguments = mapped(self._home, torch.device, mapped(self._place, Tensor, (args, kwargs)))
        targets = leaves(Tensor, [args[i] if i < len(args) else kwargs.get(key) for i, key in written_parameters(op)])
        written = [next(i for i, tensor in enumerate(tensors) if tensor is target) for target in targets]
        for storage in {self._place(target).storage for target in targets} & self._borrowed:
            self.constants[storage] = self.constants[storage].clone()
            self._borrowed.remove(storage)
        measured = self.dtype and name not in UNWRITTEN and not only_moves(op, tensors, kwargs)
        # A batch norm writes its running statistics, and its schema does not say so.
        before = [t.clone() if measured and (targets or t.numel() <= LARGE_STORAGE) else t for t in tensors]
        # Without that library, the CPU takes a hundred times as long over a product in half precision.
        with torch_names.using_libraries(mkldnn=self._has_mkldnn) if name in MATRIX_PRODUCTS else nullcontext():
            result = op(*args, **kwargs)
        returns = leaves(Tensor, result)
        _require_dense(op, returns)
        returned = [i for i, tensor in enumerate(returns) if storage_address(tensor) not in self._storages]
        outputs = [*targets, *(returns[i] for i in returned)]
        places = [self._place(tensor, made=True) for tensor in outputs]
        call = TapedCall(op, arguments, leaves(Place, arguments), written, places, returned)
        if is_from_data := any(place.storage in self._from_data for place in call.inputs):
            self._from_data.update(place.storage for place in places)
        if isinstance(result, float):
            call.kept = result
        elif self._outer in ("to", "_to_copy") and not is_from_data and call.decides and not rounds(places[0].dtype):
            call.kept = self._at_home(outputs, copy=True)  # an index made from sizes alone, as T5's buckets are
        elif torch.Tag.dynamic_output_shape in op.tags and name != "index" and not name.startswith("linalg"):
            call.kept = self._at_home(outputs, copy=True)
        measured = measured and call.kept is None and any(rounds(tensor.dtype) for tensor in outputs)
        if self.calls and self.calls[-1].name in UNWRITTEN and (clone := as_clone(call, self.calls[-1])):
            self.calls[-1] = clone
            return result
        is_renaming = name in ("_to_copy", "clone") and not measured
        for piece, wheres in [(call, None)] if is_renaming else pieces_of(call):
            if measured:
                tiles = [t[where] for t, where in zip(before + outputs, wheres, strict=True)] if wheres else None
                self._measure(piece, *((tiles[:-1], tiles[-1:]) if tiles else (before, outputs)))
            self.calls.append(piece)
        return result

    def _literal(self, tensor: Tensor) -> Tensor:
        """`torch.tensor(0.1)` was rounded before we saw it."""
        place, result = self._place(tensor), tensor.clone()
        call = TapedCall(torch.ops.aten.clone.default, [[place], {}], [place], [], [self._place(result, True)], [0])
        if tensor.is_floating_point() and in_fp64(tensor).nan_to_num().mul(8).frac().any():
            call.losses, call.literal = [Loss()], True
        self.calls.append(call)
        return result

    def _measure(self, call: TapedCall, tensors: list[Tensor], outputs: list[Tensor]) -> None:
        tensors, outputs = self._at_home(tensors), self._at_home(outputs)
        call.losses = [Loss()] if _only_rounds(call, tensors, outputs) else _losses(call, tensors, outputs)
        if kind_of(call.op) in (OpKind.SUM, OpKind.PRODUCT) and self.dtype and self.dtype.itemsize < 4:
            wider = [i for i, tensor in enumerate(tensors) if tensor.is_floating_point() and tensor.itemsize >= 4]
            call.unheld = tuple(i for i in wider if not torch.equal(tensors[i].to(self.dtype), tensors[i]))

    def _at_home(self, tensors: list[Tensor], copy: bool = False) -> list[Tensor]:
        """On the device that replays them, which is the CPU if their own has no FP64."""
        return [tensor.to(self._home(tensor.device), copy=copy) for tensor in tensors]

    def _forget_dead_storages(self, latest: int) -> None:
        """A weak reference lies beside its storage in the heap, and would keep the next one from taking that place."""
        for address in [self._recent.popleft() for _ in range(min(len(self._recent), 4))]:
            if self._storages[address][1].expired():
                del self._storages[address]
            else:
                self._recent.append(address)
        self._recent.append(latest)

    def _place(self, tensor: Tensor, made: bool = False) -> Place:
        storage, address = tensor.untyped_storage(), storage_address(tensor)
        if address not in self._storages:
            number = next(self._numbers)
            if storage.nbytes() > _PINNING_BYTES:
                self._forget_dead_storages(address)
            self._storages[address] = number, StorageWeakRef(storage)
            if not made and rounds(tensor.dtype):
                self._from_data.add(number)
            if not made:
                values = tensor.new_empty(0, dtype=tensor.dtype.to_real()).set_(storage).to(self._home(tensor.device))
                self.constants[number] = values if len(values) > LARGE_STORAGE else values.clone()
                self._borrowed.update([number] * (len(values) > LARGE_STORAGE))
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.is_conj(), tensor.is_neg()
        return Place(self._storages[address][0], storage.nbytes(), tensor.dtype, self._home(tensor.device), *layout)


def _losses(call: TapedCall, tensors: list[Tensor], outputs: list[Tensor]) -> list[Loss | None]:
    try:
        with working_in(torch.float64):
            exact = on_changed(call, tensors, _widened, call.run)
    except Exception as error:
        raise not_in_fp64(call.op, one_line(error)[:200]) from error
    losses = [loss_of(call.op, output, value) for output, value in zip(outputs, exact, strict=True)]
    return [Loss()] if not any(losses) and absorbs(call.op, tensors, exact[0]) else losses


def _only_rounds(call: TapedCall, tensors: list[Tensor], outputs: list[Tensor]) -> bool:
    """Whether a few rows show that a large call rounds in the plain way. That spares a pass in FP64."""
    result = outputs[0]
    is_plain = kind_of(call.op) in (OpKind.ARITHMETIC, OpKind.PRODUCT) or result.itemsize == 2
    if not is_plain or result.dtype not in _SAMPLED or not (rows := some_rows(call, [*tensors, result])):
        return False
    may_underflow = not result.abs().amin() > torch.finfo(result.dtype).smallest_normal
    return not may_underflow and _losses(call, rows[:-1], rows[-1:]) == [Loss()]


def _noting(tensor: Tensor, tape: Tape, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if rounds(tensor.dtype) and tape.untaped is None:
        frame = next(f for f in reversed(traceback.extract_stack()[:-1]) if not torch_names.is_library_file(f.filename))
        tape.untaped = f"{frame.filename}:{frame.lineno}" + (f" ({frame.line})" if frame.line else "")
    return method(tensor, *args, **kwargs)


def _draws(op: OpOverload, args: Any, kwargs: Any) -> bool:
    """Tries an op that may draw, such as attention with no dropout, on copies and with the random state put back."""
    if leaves(torch.Generator, (args, kwargs)):
        return True
    devices = [*leaves(torch.device, kwargs), *(tensor.device for tensor in leaves(Tensor, args)), torch.device("cpu")]
    before = random_state(devices[0])
    with isolated_rng(devices[0]):
        op(*mapped(Tensor.clone, Tensor, args), **mapped(Tensor.clone, Tensor, kwargs))
        return has_drawn_since(before, devices[0])


def _widened(tensor: Tensor) -> Tensor:
    """An FP64 tensor is first rounded to FP32: a kernel need not follow a reference that calls `.double()`."""
    if tensor.dtype.to_real() == torch.float64:
        tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    return tensor.to(wide(tensor.dtype))


def _unaliased(result: Any, inputs: list[Tensor]) -> Any:
    """A decomposition may hand back its input, where the op would have made a copy."""
    taken = {storage_address(tensor) for tensor in inputs}
    fresh = mapped(lambda tensor: tensor.clone() if storage_address(tensor) in taken else tensor, Tensor, result)
    return tuple(fresh) if isinstance(result, tuple) else fresh


def _require_dense(op: OpOverload, tensors: list[Tensor]) -> None:
    if any(tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized for tensor in tensors):
        raise not_in_fp64(op, "a tensor is sparse, nested or quantized")


@contextmanager
def _plain_ops() -> Iterator[None]:
    """Attention, recurrent layers and compiled helpers go the way that shows their insides."""
    with ExitStack() as stack:
        stack.enter_context(torch_names.as_written())
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(without_warnings())
        stack.enter_context(torch_names.using_libraries(cudnn=False, mkldnn=False))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield
