"""The calls of a tape that its results depend on, and the memory that they need."""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from peat_lightning.budgets.taped.calls import OpKind, TapedCall, kind_of
from peat_lightning.budgets.taped.memory import Memory, Place, is_fp8, view_of, wide, working
from peat_lightning.budgets.taped.replay import Exact
from peat_lightning.budgets.taped.tape import LARGE_STORAGE, Tape
from peat_lightning.support.allocation import Allocator
from peat_lightning.support.deadline import require_time
from peat_lightning.support.torch_names import storage_address


class Instruction(NamedTuple):
    #: Its place among all the calls that any result needs.
    number: int
    call: TapedCall
    #: The storages that are needed no more after it.
    finished: set[int]


class Program:
    def __init__(self, tape: Tape, results: dict[str, Place]) -> None:
        self.results, self.outermost, self.untaped = results, tape.outermost, tape.untaped
        self.calls = [step.call for step in _steps(tape.calls, results)]
        needed = {place.storage for place in (*self.places(), *results.values())}
        self.constants = {storage: values for storage, values in tape.constants.items() if storage in needed}
        self._changed = {call.inputs[i].storage for call in self.calls for i in call.written}
        self._plan(results)

    def only(self, names: Collection[str]) -> "Program":
        """Without the calls that only the other results need."""
        if len(names) == len(self.results):
            return self
        fewer = copy.copy(self)
        fewer._plan({name: self.results[name] for name in names})
        return fewer

    def _plan(self, results: dict[str, Place]) -> None:
        self.results, self._steps = results, _steps(self.calls, results)
        #: For an output's storage, that of an operand which it takes the place of.
        self._successors: dict[int, int] = {}
        #: The calls whose output is their input's very memory.
        self._renamings: set[int] = set()
        self._spare_copies()

    def copy_constants(self, *, but: Iterable[Tensor]) -> None:
        """The tape only borrows large ones. If a kernel changed one, later draws would take that for rounding."""
        safe = {storage_address(tensor) for tensor in but}
        for storage, values in self.constants.items():
            if len(values) > LARGE_STORAGE and storage_address(values) not in safe:
                self.constants[storage] = values.clone()

    def places(self) -> Iterator[Place]:
        return (place for call in self.calls for place in call.inputs + call.outputs)

    def sizes(self) -> list[int]:
        """The largest tensor of each call."""
        return [max(place.size for place in call.inputs + call.outputs) for call in self.calls]

    def peak_size(self) -> int:
        """The most elements that one draw holds at a time."""
        live: dict[int, int] = {}
        held = peak = 0
        for _, call, finished in self._steps:
            for place in (place for place in call.outputs if place.storage not in live):
                held -= live.pop(self._successors.get(place.storage, -1), 0)
                live[place.storage] = place.storage_bytes // place.dtype.itemsize
                held += live[place.storage]
            peak = max(peak, held)
            held -= sum(live.pop(storage, 0) for storage in finished)
        return peak

    def run(self, arithmetic: Exact, allocator: Allocator | None = None) -> dict[str, Tensor]:
        """In the default dtype, which `undisturbed` sets."""
        memory, waiting, successors = Memory(allocator), dict(self.constants), dict(self._successors)

        def read(place: Place) -> Tensor:
            if (values := waiting.get(place.storage)) is None:
                return memory.read(place)
            is_changed = place.storage in self._changed
            is_as_taped = not (is_changed or arithmetic.alters_constants) and values.dtype == place.dtype
            if is_as_taped and values.numel() > LARGE_STORAGE and 0 not in place.stride:
                return view_of(values[None], place).to(working(place.dtype))  # a model's weights are never all widened
            rows = waiting.pop(place.storage).to(working(values.dtype), copy=is_changed)[None]
            memory.load(place.storage, arithmetic.constant(place.storage, rows, values.dtype), values.dtype)
            return memory.read(place)

        for index, call, finished in self._steps:
            require_time()
            operands = [read(place) for place in call.inputs]
            values = (arithmetic.renamed if index in self._renamings else arithmetic.call)(index, call, operands)
            for position, (place, value) in enumerate(zip(call.outputs, values, strict=True)):
                if place.storage in successors:
                    memory.share(successors.pop(place.storage), place)
                (memory.write if position < len(call.written) else memory.create)(place, value)
            for storage in finished:
                memory.free(storage)
        return {name: read(place) for name, place in self.results.items()}

    def _is_free_cast(self, call: TapedCall) -> bool:
        """An exact cast between floats needs no copy, unless one side is written to."""
        if call.name != "_to_copy" or call.inexact or call.whole is not None:
            return False
        source, target = call.inputs[0], call.outputs[0]
        same = source.device == target.device and wide(source.dtype) == wide(target.dtype) and not source.negated
        return same and not is_fp8(target.dtype) and not {source.storage, target.storage} & self._changed

    def _spare_copies(self) -> None:
        """A clone may take over an operand that nothing else needs. A call in pieces may write over one."""
        shared = set(self.constants)
        for number, call, finished in self._steps:
            is_last_use = (
                bool(call.inputs) and call.inputs[0].storage in finished and call.inputs[0].storage not in shared
            )
            if self._is_free_cast(call):
                self._renamings.add(number)
                shared.update([] if is_last_use else [call.inputs[0].storage, call.outputs[0].storage])
            elif call.name == "clone" and is_last_use and not call.inexact:
                self._renamings.add(number)
            if call.whole is None or call.written or kind_of(call.op) is OpKind.PRODUCT:
                continue
            output = call.whole.outputs[0]
            for storage in finished - shared - {output.storage}:
                if all(_lies_alike(place, output) for place in call.whole.inputs if place.storage == storage):
                    self._successors[output.storage] = storage


def _steps(calls: Sequence[TapedCall], results: dict[str, Place]) -> list[Instruction]:
    needed, steps = {place.storage for place in results.values()}, []
    for number, call in reversed(list(enumerate(calls))):
        if isinstance(call.kept, float) or any(place.storage in needed for place in call.outputs):
            touched = {place.storage for place in call.inputs + call.outputs}
            steps.append(Instruction(number, call, touched - needed))
            needed |= touched
    return steps[::-1]


def _lies_alike(first: Place, second: Place) -> bool:
    ours, theirs = (
        (place.storage_bytes // place.dtype.itemsize, wide(place.dtype), *place[3:]) for place in (first, second)
    )
    return ours == theirs and first.size == first.storage_bytes // first.dtype.itemsize
