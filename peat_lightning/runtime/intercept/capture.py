"""Captures the samples of one observed step. Tensors are handed to a sink at once, and never held here."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch import Tensor

from peat_lightning.faults.strike import CUSTOM, PHASES, Strike
from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.recording.background import BackgroundSink
from peat_lightning.recording.format import SHARED, SampleEntry, StepEntry, StrikeEntry, TensorEntry
from peat_lightning.recording.tensors import TensorSink, checksum, dtype_name, host_values
from peat_lightning.runtime.intercept.gradients import Edge, edge_of, watch_operands, watch_outputs
from peat_lightning.step.state import has_drawn_since
from peat_lightning.support.torch_names import backward_pass_number, in_autograd_function, in_backward_pass, tree_leaves


def batch_digest(batch: Any) -> str | None:
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]
    tensors = [tensor for tensor in tensors if tensor.layout == torch.strided and not tensor.is_nested]
    # In bfloat16, so that a true-bf16 run still lines up with an FP32 one.
    rounded = (t.detach().bfloat16() if t.is_floating_point() else t for t in tensors)
    digests = sorted(checksum(host_values(tensor)) for tensor in rounded)
    return xxhash.xxh3_64_hexdigest("".join(digests).encode()) if digests else None


class StepCapture:
    def __init__(
        self, step: StepEntry, sink: TensorSink, loss_scale: Callable, keeps_results: bool, left_out: Collection[str]
    ) -> None:
        self.step, self.sink, self.loss_scale = step, BackgroundSink(sink), loss_scale
        self.keeps_results, self._left_out = keeps_results, left_out
        #: The first thing that went wrong. It is never raised into the user's forward or backward pass.
        self.failure: Exception | None = None
        self.is_open = True
        self._samples: list[SampleCapture] = []
        self._calls: Counter[tuple[str, str]] = Counter()
        #: Each call's place in the forward pass.
        self._order: dict[tuple[str, str, int], int] = {}
        self._awaiting_recompute: dict[tuple[str, str], list[int]] = defaultdict(list)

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
            for sample in self._samples:
                sample.finish()
            self.sink.settle(self.step)
            self.step.samples.sort(key=lambda sample: self._order[sample.key])
        self.sink.close()

    def open(
        self, layer: str, call: Call, cast: torch.dtype | None, sources: Mapping[str, Any], *, transposed: bool
    ) -> "SampleCapture | None":
        """`sources` are the parameters that some of the call's tensors were made from, as by `1 + weight`."""
        if self.is_open and layer not in self._left_out and (index := self._call_index(layer, call)) is not None:
            with self.guard():
                entry = self._entry(layer, index, call, cast)
                self._samples.append(SampleCapture(self, entry, call, sources, transposed))
                self.step.samples.append(entry)
                return self._samples[-1]
        return None

    def _entry(self, layer: str, index: int, call: Call, cast: torch.dtype | None) -> SampleEntry:
        tensors = {name: self.sink.put(tensor) for name, tensor in call.tensors.items()}
        settings = {name: value for name, value in call.arguments.items() if name not in tensors}
        entry = SampleEntry(layer, call.op.name, index, tensors, settings, call.device.type)
        entry.on_cpu = tuple(name for name, t in call.tensors.items() if t.is_cpu) if entry.device != "cpu" else ()
        if call.autocast:
            entry.autocast, entry.cast = dtype_name(call.autocast), cast and dtype_name(cast)  # type: ignore[assignment]
        if not isinstance(call.op, BuiltinOp):
            entry.form, entry.parameters = (call.form.positional, call.form.keywords), tuple(sorted(call.parameters))
        return entry

    def _call_index(self, layer: str, call: Call) -> int | None:
        """Checkpointing runs a call twice. It is captured in the pass whose graph the gradient flows through."""
        key = layer, call.op.name
        if in_backward_pass():
            waiting = self._awaiting_recompute[key]
            return waiting.pop() if waiting else None
        index = self._calls[key]
        self._calls[key] += 1
        self._order[(*key, index)] = len(self._order)
        if in_autograd_function():  # a reentrant first pass
            self._awaiting_recompute[key].append(index)
            return None
        return index


class SampleCapture:
    """It is made before the call runs, and lives as long as the call's graph, so it holds none of its tensors."""

    def __init__(self, step: StepCapture, entry: SampleEntry, call: Call, sources: Mapping, transposed: bool) -> None:
        self._step, self._entry = step, entry
        self._custom_results: dict[int, TensorEntry] = {}
        self._outputs: list[str] = []
        self._backward_pass: int | None = None
        self._transposed = {"dW"} if transposed else set()
        self._edges = _operand_edges(call, sources) if step.keeps_results and torch.is_grad_enabled() else {}
        self._shares_to_come: Counter[str] = Counter()
        self._sums: Results = {}

    def watch(self, call: Call, outputs: Results, first_node: int) -> Results:
        """The call has run. Returns the outputs to use from here on."""
        self._outputs = list(outputs)
        with self._step.guard():
            if call.random_state is not None and not isinstance(call.op, BuiltinOp):
                self._entry.random = has_drawn_since(call.random_state, call.device)
            if self._step.keeps_results:
                self._entry.results = {name: self._step.sink.put(output.detach()) for name, output in outputs.items()}
                self._shares_to_come.update(watch_operands(outputs, self._edges, first_node, self._keep_share))
        self._edges = {}
        return watch_outputs(outputs, first_node, self._keep_grad_output)

    def finish(self) -> None:
        """Some of a gradient's shares never come, where an output is not used."""
        for name in list(self._sums):
            self._keep_gradient(name)
        entry = self._entry
        entry.grad_outputs = {name: entry.grad_outputs[name] for name in self._outputs if name in entry.grad_outputs}
        order = [*self._outputs, *sorted(entry.results.keys() - self._outputs)]
        entry.results = {name: entry.results[name] for name in order if name in entry.results}

    def keep_custom_result(self, strike: Strike, struck: Tensor) -> None:
        if self._step.is_open and strike.seed not in self._custom_results:
            with self._step.guard():
                self._custom_results[strike.seed] = self._step.sink.put(struck)

    def keep_strike(self, strike: Strike) -> None:
        struck = self._custom_results.get(strike.seed)
        if self._step.is_open and (struck or strike.error != CUSTOM):
            fields = (strike.error, strike.phase, strike.operand, strike.num_pos, strike.bit, strike.seed, struck)
            entry = StrikeEntry(strike.fault or strike.error, *fields, strike.indices)  # type: ignore[arg-type]
            if entry not in self._entry.strikes:
                self._entry.strikes.append(entry)
                self._entry.strikes.sort(key=lambda kept: PHASES.index(kept.phase))

    def _in_first_backward_pass(self) -> bool:
        if self._backward_pass is None:
            self._backward_pass = backward_pass_number()
        return self._step.is_open and self._backward_pass == backward_pass_number()

    def _keep_grad_output(self, output: str, gradient: Tensor) -> None:
        if self._in_first_backward_pass():
            with self._step.guard():
                self._entry.loss_scale = self._step.loss_scale()
                self._entry.grad_outputs[output] = self._step.sink.put(gradient)

    def _keep_share(self, name: str, share: Tensor) -> None:
        if self._in_first_backward_pass():
            with self._step.guard():
                self._shares_to_come[name] -= 1
                earlier, is_last = self._sums.get(name), not self._shares_to_come[name]
                share = share.detach()
                self._sums[name] = earlier + share if earlier is not None else share if is_last else share.clone()
                if is_last:
                    self._keep_gradient(name)

    def _keep_gradient(self, name: str) -> None:
        gradient = self._sums.pop(name)
        self._entry.results[name] = self._step.sink.put(gradient.t() if name in self._transposed else gradient)


def _operand_edges(call: Call, sources: Mapping[str, Tensor]) -> dict[Edge, str]:
    """A tensor that is passed twice has one gradient, which is named for both."""
    names: dict[Edge, list[str]] = defaultdict(list)
    for operand in call.operands:
        if (tensor := sources.get(operand.argument, call[operand.argument])).requires_grad:
            names[edge_of(tensor)].append(operand.gradient)
    return {edge: SHARED.join(gradients) for edge, gradients in names.items()}
