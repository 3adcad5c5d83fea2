"""A `PlaybackRecorder` at work in one run."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch

from peat_lightning import __version__
from peat_lightning.recording import budget
from peat_lightning.recording.curves import Curves, read_curves
from peat_lightning.recording.format import MANIFEST, Manifest, StepEntry, read_manifest
from peat_lightning.recording.stored_call import StoredCall
from peat_lightning.recording.writer import Writer, check_folder, clear_folder
from peat_lightning.runtime.intercept.handling import Plan
from peat_lightning.runtime.intercept.layers import ModelLayers
from peat_lightning.runtime.intercept.recognition import Layer
from peat_lightning.runtime.record.observing import ObservingSession, Scope
from peat_lightning.runtime.record.storability import why_unstorable
from peat_lightning.runtime.run import Position, Run
from peat_lightning.runtime.session import StepOffset
from peat_lightning.step.distributed import shape_of
from peat_lightning.support.messages import PeatError, counted, format_bytes, listing, log, warn

_OVER_BUDGET = "over max_bytes"
#: A recording up to this size keeps all its default steps, however short the run.
_SMALL_BYTES = 64 * 2**20


class RecordingSession(ObservingSession):
    sink: Writer

    def __init__(
        self, run: Run, origin: StepOffset, scope: Scope, folder: Path, max_bytes: int, overwrite: bool, results: bool
    ) -> None:
        super().__init__(run, origin, scope)
        self.on_failure = f"a step could not be added to the recording {str(folder)!r}; the finished steps are intact"
        model = ModelLayers(run.model)
        self.observed = model.choose(scope.layers, scope.op)
        self.sink = Writer(folder, run.rank, max_bytes // len(scope.ranks))
        self._folder, self._max_bytes, self._overwrite = folder, max_bytes, overwrite
        self._continuing = run.resumed or run.is_retry or origin != StepOffset()
        self._leads = run.rank == scope.ranks[0]
        self._is_open = self._announced = False
        self._steps_kept, self._curves = 0, Curves()
        self.keeps_results, self._tried = results, set[tuple[str, str]]()
        ops = {layer.name: layer.op.name for layer in self.observed if isinstance(layer, Layer)}
        self._manifest = Manifest(writer=uuid4().hex, layers=ops, left_out=dict(model.skipped), compiled=run.compiled)
        self._manifest.covered, self._manifest.uncovered = self.announce_coverage(model)
        self.left_out, self._named = self._manifest.left_out, model.named(scope.layers)
        held = (layer for layer in self.observed if isinstance(layer, Layer))
        self._kinds = {layer.name: (ops[layer.name], getattr(layer.blank_weight, "shape", None)) for layer in held}
        self._on_recording_ranks(self._claim_folder)

    def _on_recording_ranks(self, action: Callable[[], None]) -> None:
        """One recording rank needs no word with the others, which may not even have the callback."""
        act = action if self.run.rank in self.ranks else lambda: None
        if len(self.ranks) > 1:
            self.run.together(act)
        else:
            act()

    def _claim_folder(self) -> None:
        check_folder(self._folder, continuing=self._continuing, overwrite=self._overwrite)
        if self._continuing and (self._folder / MANIFEST).exists():
            self._adopt(read_manifest(self._folder))
        else:
            self._thin_by_weights()
        self.sink.lock()

    def _adopt(self, earlier: Manifest) -> None:
        if earlier.layers != self._manifest.layers:
            differing = sorted({name for name, _ in earlier.layers.items() ^ self._manifest.layers.items()})
            raise PeatError(
                f"{str(self._folder)!r} holds a recording of other layers ({listing(differing)}), which this resumed "
                "run cannot continue; choose the same layers, or another folder"
            )
        self._manifest.left_out.update(earlier.left_out)
        self._manifest.faults = earlier.faults
        self._manifest.compiled |= earlier.compiled
        if (step := earlier.nonfinite_loss_at) is not None and step < self.origin.step + self.run.first_step:
            self._manifest.nonfinite_loss_at = step
        self.observed = [layer for layer in self.observed if layer.name not in earlier.left_out]

    def _thin_by_weights(self) -> None:
        """The weights' sizes are known already, so a huge model's first step is never written whole."""
        steps = self.schedule.remaining(self.run.first_step, 0, done=0)
        costs: dict[str, Any] = {}
        for name, weight in ((layer.name, layer.weight) for layer in self.observed if layer.weight is not None):
            costs[name] = {
                id(weight): math.prod(shape_of(weight)) * weight.itemsize * (steps if weight.requires_grad else 1)
            }
        order = budget.priorities(self._kinds, self._named)
        self._leave_out(set(order) - set(budget.thin(order, costs, self.sink.max_bytes)), _OVER_BUDGET)
        if not self.observed:
            least = format_bytes(min(budget.total(costs, [name]) for name in costs))
            raise PeatError(
                f"max_bytes={self._max_bytes} has no room for any layer: the smallest weight alone takes {least} "
                f"over {steps} steps; raise max_bytes, or record fewer steps with every="
            )

    def _leave_out(self, names: Collection[str], reason: str) -> None:
        self._manifest.left_out |= {name: reason for name in self._kinds if name in names}
        self.observed = [target for target in self.observed if target.name not in names]

    def plans(self, position: Position, batch: Any) -> list[Plan]:
        # The folder is changed only now, when every other callback has accepted its arguments too.
        if not self._is_open:
            self._is_open = True
            observing, self.observing = self.observing, False
            # A fresh run has lost nothing yet, and is told at once. A resumed one must go on.
            with self.guard(self.on_failure) if self._continuing else nullcontext():
                self._on_recording_ranks(self._write_first_manifest)
                self._on_recording_ranks(lambda: self._continue_from(self.origin.step + position.step))
                self.observing = observing
        return super().plans(position, batch)

    def _write_first_manifest(self) -> None:
        if not self._leads:
            return
        if not self._continuing:
            clear_folder(self._folder)
        faults = [fault for peer in self.peers() for fault in peer.faults]
        self._manifest.faults = list(dict.fromkeys([*self._manifest.faults, *faults]))
        self._manifest.environment = _environment(self.run.model)
        self.sink.write_manifest(self._manifest)
        names = [layer.name for layer in self.observed]
        log.info(f"recording {counted(len(names), 'layer')} ({listing(names, most=4)}) to {self._folder}")

    def _continue_from(self, step: int) -> None:
        self._manifest.writer = read_manifest(self._folder).writer
        self._steps_kept = len(self.sink.continue_from(step))
        self._curves = read_curves(self._folder).continued_at(step, resumed=self.run.resumed)

    def is_due(self, position: Position) -> bool:
        if not super().is_due(position):
            return False
        with self.guard(self.on_failure):
            if read_manifest(self._folder).writer == self._manifest.writer:
                return True
            self.observing = False
            raise PeatError("another run in this process has taken it over")
        return False

    def commit(self, step: StepEntry) -> None:
        before = len(self.left_out)
        for sample in step.samples:  # the callers of a registered function show only now
            self._kinds.setdefault(sample.layer, (sample.op, None))
        self._leave_out_unstorable(step)
        here = step.step - self.origin.step, step.epoch - self.origin.epoch
        if not self._announced:
            self._thin_short_run(step)
        steps_left = self.schedule.remaining(*here, self._steps_kept)
        nbytes = self._fit_budget(step, steps_left)
        self.observing = len(self.left_out) == before or any(name not in self.left_out for name in self._kinds)
        if step.samples:
            self.sink.commit(step)
            self._steps_kept += 1
        else:
            self.discard()
        if len(self.left_out) > before and self._leads:
            self.sink.write_manifest(self._manifest)
        if len(self.left_out) > before or not self._announced:
            self._announce(nbytes, steps_left)
        self._save_curves()

    def _thin_short_run(self, step: StepEntry) -> None:
        """Steps that lie so close together are much alike."""
        thinned = self.schedule.thinned()
        usual, fewer = (schedule.remaining(0, 0, done=0) for schedule in (self.schedule, thinned))
        costs = budget.measured_costs(step.samples, usual, lambda _: False)
        if fewer < usual and budget.total(costs, list(costs)) > _SMALL_BYTES:
            self.schedule, self._manifest.thinned = thinned, True
            self.sink.write_manifest(self._manifest) if self._leads else None
            log.info(f"this run is short, so {fewer} of its steps are recorded, and not {usual}; choose with every=")

    def show_loss(self, loss: float, axis: int) -> None:
        if self.position:
            self._curves.loss.append((self.origin.step + self.position.step, loss))
        if not math.isfinite(loss):
            self.see_hidden_loss(loss)

    def show_accuracy(self, metrics: Mapping[str, Any], axis: int) -> None:
        if self.position:
            self._curves.add_accuracy(self.origin.step + self.position.step, metrics)

    def _save_curves(self) -> None:
        has_some = self._leads and (self._curves.loss or self._curves.accuracy)
        if has_some and read_manifest(self._folder).writer == self._manifest.writer:
            self.sink.write_curves(self._curves)

    def see_hidden_loss(self, loss: float) -> None:
        if self._leads and self.position and self._manifest.nonfinite_loss_at is None:
            self._manifest.nonfinite_loss_at = self.origin.step + self.position.step
            with self.guard(self.on_failure):
                if read_manifest(self._folder).writer == self._manifest.writer:
                    self.sink.write_manifest(self._manifest)

    def _leave_out_unstorable(self, step: StepEntry) -> None:
        """One layer's odd argument must not cost the others their step."""
        reasons: dict[str, list[str]] = {}
        for sample in (sample for sample in step.samples if sample.form):
            is_new = (sample.layer, sample.op) not in self._tried
            self._tried.add((sample.layer, sample.op))
            if reason := why_unstorable(StoredCall(step, sample, self.sink), thoroughly=is_new):
                reasons.setdefault(reason, []).append(sample.layer)
        for reason, layers in reasons.items():
            self._leave_out(layers, reason)
            warn(f"{listing(dict.fromkeys(layers))} cannot be recorded: {reason}")
        step.samples = [sample for sample in step.samples if sample.layer not in self.left_out]

    def _fit_budget(self, step: StepEntry, steps_left: int) -> int:
        """Leaves layers out of the step, and of those to come. Returns what the recording will take."""
        costs = budget.measured_costs(step.samples, steps_left, self.sink.holds)
        order = [name for name in budget.priorities(self._kinds, self._named) if name not in self.left_out]
        # Every layer that goes makes the manifest longer, and the old one is there until the new one replaces it.
        free_bytes = self.sink.free_bytes
        if budget.total(costs, order) > free_bytes:
            free_bytes -= sum(2 * len(name) + 64 for name in order) + (self._folder / MANIFEST).stat().st_size
        kept = budget.thin(order, costs, free_bytes)
        self._leave_out(set(order) - set(kept), _OVER_BUDGET)
        step.samples = [sample for sample in step.samples if sample.layer not in self.left_out]
        return self.sink.max_bytes - free_bytes + budget.total(costs, kept)

    def _announce(self, nbytes: int, steps_left: int) -> None:
        self._announced = True
        limit = format_bytes(self._max_bytes)
        if left_out := [name for name, reason in self._manifest.left_out.items() if reason == _OVER_BUDGET]:
            warn(
                f"to stay within max_bytes ({limit}), {len(left_out)} of {len(self._kinds)} layers are left "
                f"out: {listing(left_out)}; `peat info` lists them. Raise max_bytes, or name the layers you need"
            )
        steps = self._steps_kept - 1 + steps_left
        if self.observing:
            log.info(
                f"the recording will take up to about {format_bytes(nbytes)} of {limit}, in {counted(steps, 'step')}"
            )

    def discard(self) -> None:
        self.sink.discard_unfinished()

    def close(self, *, finished: bool) -> None:
        with self.guard(self.on_failure):
            self._save_curves()
        with self.guard(self.on_failure):
            self.sink.unlock()


def _environment(model: Any) -> dict[str, str]:
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {"peat-lightning": __version__, "torch": str(torch.__version__), "device": name}
