"""Captures the samples of one observed step. Tensors are handed to a sink at once, and never held here."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.utils._pytree import tree_leaves

from peat_lightning.faults.strike import CUSTOM, PHASES, Strike
from peat_lightning.ops.base import Call
from peat_lightning.profiler.kernels import current_autocast
from peat_lightning.recording.background import BackgroundSink
from peat_lightning.recording.format import SampleEntry, StepEntry, StrikeEntry, TensorEntry
from peat_lightning.recording.tensors import TensorSink, checksum, dtype_name, host_values


class StepCapture:
    def __init__(self, step: StepEntry, sink: TensorSink, loss_scale: Callable[[], float]) -> None:
        self.step, self.sink, self.loss_scale = step, BackgroundSink(sink), loss_scale
        #: The first thing that went wrong. It is never raised into the user's forward or backward pass.
        self.failure: Exception | None = None
        self.is_open = True
        self._calls: Counter[str] = Counter()
        self._awaiting_recompute: dict[str, list[int]] = defaultdict(list)

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = self.failure or error
            self.is_open = False

    def settle(self) -> None:
        """From here on every tensor is in the sink, or `failure` says why not."""
        with self.guard():
            self.sink.settle(self.step)
        self.sink.close()

    def note_batch(self, batch: Any) -> None:
        with self.guard():
            tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
            tensors = [tensor for tensor in tensors if tensor.layout == torch.strided and not tensor.is_nested]
            # In bfloat16, so that a true-bf16 run still lines up with an FP32 one.
            rounded = (t.detach().bfloat16() if t.is_floating_point() else t for t in tensors)
            digests = sorted(checksum(host_values(tensor)) for tensor in rounded)
            self.step.batch = xxhash.xxh3_64_hexdigest("".join(digests).encode()) if digests else None

    def open(self, layer: str, call: Call) -> "SampleCapture | None":
        if self.is_open and (index := self._call_index(layer)) is not None:
            with self.guard():
                device, autocast = call.input.device, current_autocast(call.input.device)
                tensors = {name: self.sink.put(tensor) for name, tensor in call.tensors.items()}
                settings = {name: _plain(value) for name, value in call.arguments.items() if name not in tensors}
                entry = SampleEntry(layer, call.op.name, index, tensors, settings, device.type)
                entry.autocast = dtype_name(autocast) if autocast else None  # type: ignore[assignment]
                self.step.samples.append(entry)
                return SampleCapture(self, entry)
        return None

    def _call_index(self, layer: str) -> int | None:
        """Checkpointing runs a call twice. It is captured in the pass whose graph the gradient flows through."""
        if torch._C._current_graph_task_id() != -1:  # inside a backward pass
            waiting = self._awaiting_recompute[layer]
            return waiting.pop() if waiting else None
        index = self._calls[layer]
        self._calls[layer] += 1
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():  # a reentrant first pass
            self._awaiting_recompute[layer].append(index)
            return None
        return index


class SampleCapture:
    def __init__(self, step: StepCapture, entry: SampleEntry) -> None:
        self._step, self._entry = step, entry
        self._custom_results: dict[int, TensorEntry] = {}

    def keep_grad_output(self, gradient: Tensor) -> None:
        if self._step.is_open and self._entry.grad_output is None:
            with self._step.guard():
                self._entry.loss_scale = self._step.loss_scale()
                self._entry.grad_output = self._step.sink.put(gradient)

    def keep_custom_result(self, strike: Strike, struck: Tensor) -> None:
        if self._step.is_open and strike.seed not in self._custom_results:
            with self._step.guard():
                self._custom_results[strike.seed] = self._step.sink.put(struck)

    def keep_strike(self, strike: Strike) -> None:
        struck = self._custom_results.get(strike.seed)
        if self._step.is_open and (struck or strike.error != CUSTOM):
            fields = (strike.error, strike.phase, strike.operand, strike.num_pos, strike.bit, strike.seed, struck)
            entry = StrikeEntry(strike.fault or strike.error, *fields)  # type: ignore[arg-type]
            if entry not in self._entry.strikes:
                self._entry.strikes.append(entry)
                self._entry.strikes.sort(key=lambda kept: PHASES.index(kept.phase))


def _plain(value: Any) -> Any:
    """NumPy scalars and lists, as the JSON will give them back."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if hasattr(value, "item") else value
