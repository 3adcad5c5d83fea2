"""The micro-batches that lead up to one update, with all that is needed to run them again or to take them back."""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from peat_lightning.runtime.guard.batches import MicroBatch, copied, data_variables
from peat_lightning.runtime.guard.local_gradients import LocalGradients
from peat_lightning.runtime.guard.passes import PassRecord
from peat_lightning.runtime.guard.readings import Statistics, norms, total, wide_dtype
from peat_lightning.runtime.guard.returned import Returned
from peat_lightning.runtime.run import Run
from peat_lightning.step.distributed import Ranks, local, whole
from peat_lightning.step.events import CLIP_BY_NORM, Rescaling, parameters_of
from peat_lightning.step.snapshot import Contents, Copies, ReachableState, changes_between, marks_of
from peat_lightning.step.state import Circumstances
from peat_lightning.support.tensors import is_plain, is_real

#: The most that is copied of a model's buffers, and of the weights that its forward pass moves, in each step.
MOST_STATE_BYTES = 2**28
GRADIENTS_EDITED = "code of your own changed the gradients after the backward pass"
WEIGHTS_EDITED = "a weight or a buffer changed between the micro-batches, or after them"


@dataclass
class RunPatterns:
    """What the run's earlier steps have shown of it."""

    optimizers: list[Any]
    #: Where the gradients are read if they do not stay in `.grad`.
    local_gradients: LocalGradients | None = None
    #: The parameters that a micro-batch itself moves, as MoCo's does its key encoder.
    moving: set[int] = field(default_factory=set)
    #: Changes that showed only by value. Most steps are not compared so, and are taken to make them too.
    hidden_edits: set[str] = field(default_factory=set)
    #: The batch's tensors that held a NaN in a sound step, as masked labels do.
    harmless: set[str] = field(default_factory=set)
    is_first_step: bool = True
    variables: dict[str, Any] = field(default_factory=dict)
    returned: Returned = field(default_factory=Returned)


def _is_small(parameter: Tensor) -> bool:
    return is_plain(parameter) and parameter.numel() <= 2**16


class StepAttempt:
    def __init__(self, run: Run, ranks: Ranks, patterns: RunPatterns, function: Any, *, by_value: bool) -> None:
        """`function` is the first micro-batch's, or None if the loop hands over none."""
        self.run, self.ranks, self.patterns, self.by_value = run, ranks, patterns, by_value
        self.reach = ReachableState(run.model, run.keepers_of_logs(), has_shards=ranks.is_sharded)
        self.trained = list({id(p): p for optimizer in patterns.optimizers for p in parameters_of(optimizer)}.values())
        self.trained = patterns.local_gradients.parameters if patterns.local_gradients else self.trained
        self.device = (self.trained[0] if self.trained else torch.empty(0)).device
        #: Of the readings.
        self.dtype = wide_dtype(self.trained)
        self.statistics = Statistics(self.reach.modules, self.device)
        self.reach.add_function(function if run.is_plain_loop else None)
        self.start = self._last_contents = self.reach.read()
        # A first step may set small weights from its batch, as ActNorm does.
        moving = [
            p for p in self.reach.parameters if id(p) in patterns.moving or (patterns.is_first_step and _is_small(p))
        ]
        # DeepSpeed owns the weights' memory, and overwrites them from its FP32 copies.
        self.copies = Copies([*self.reach.state, *([] if run.engine else moving)], MOST_STATE_BYTES)
        self._tensors = [*(self.reach.parameters or self.trained), *self.reach.state]
        self._note_gradients_at_start()
        self.batches: list[MicroBatch] = []
        self.rescalings: list[Rescaling] = []
        #: Each parameter's gradient's norm before a clip that spread a NaN over all of them.
        self.before_clip: dict[Tensor, float] | None = None
        #: Why it cannot be run again; and the changes, made outside its calls, that a repeat would lack.
        self.obstacle: str | None = None
        self.edits: set[str] = set()
        self.has_updated = self.was_eager = self.was_intercepted = False
        self._weight_marks: list[Any] | None = None
        self._gradient_marks: list[Any] | None = None
        if any(isinstance(module, nn.modules.lazy.LazyModuleMixin) for module in self.reach.modules) and any(
            map(nn.parameter.is_lazy, self._tensors)
        ):
            self.obstacle = "a lazy module is made in this step"

    def _note_gradients_at_start(self) -> None:
        present = [gradient for parameter in self.trained if (gradient := parameter.grad) is not None]
        self._old_gradients = [weakref.ref(gradient) for gradient in present]
        few = sorted(present, key=Tensor.numel)[:4] if self.run.is_plain_loop else []
        self._stale = norms(few, self.device) if few else None

    def lasting_gradients(self) -> set[int]:
        """Those that outlive a step, and are zeroed in place. A CUDA graph or a flat buffer may count on them."""
        return {id(ref()) for ref in self._old_gradients} & {id(p.grad) for p in self.trained if p.grad is not None}

    def enter(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> MicroBatch:
        changes: Contents = {}
        if self.batches:
            self.reach.add_function(function if self.run.is_plain_loop else None)
            self.look_for_edits()
            self.edits |= {GRADIENTS_EDITED} if self.rescalings else set()
            changes, self.rescalings = self.changes_since_last_call(), []
        self._weight_marks = marks_of(self._tensors, by_value=True) if self.by_value else None
        variables, before = data_variables(function) if self.run.is_plain_loop else {}, self.patterns.variables
        new = {name: value for name, value in variables.items() if before.get(name, value) is not value}
        self.patterns.variables, circumstances = variables, Circumstances(self.device, self.ranks.switches)
        batch = MicroBatch(function, copied((args, kwargs)), new, circumstances, changes, PassRecord(self.run))
        self.patterns.returned.see_passed_on(batch, (args, kwargs))
        self.batches.append(batch)
        return batch

    def leave(self, returned: Any) -> None:
        self._last_contents, before = self.reach.read(), self._weight_marks
        self._weight_marks = marks_of(self._tensors, by_value=self.by_value)
        if before is not None:
            marks = zip(self._tensors, before, self._weight_marks, strict=True)
            self.patterns.moving |= {id(tensor) for tensor, old, new in marks if old != new}
        self._gradient_marks = self._marks_of_gradients()
        self.patterns.returned.keep(returned)

    def note_harmless_inputs(self) -> None:
        """The step was sound."""
        tensors = (item for batch in self.batches for item in batch.tensors().items())
        self.patterns.harmless |= {name for name, t in tensors if is_real(t) and not t.isfinite().all()}

    def was_abandoned(self) -> bool:
        """A loop may drop its gradients and go on, or hand over calls that train nothing."""
        if not any(batch.passes.losses for batch in self.batches):
            return all(parameter.grad is None for parameter in self.trained) and not self.ranks.is_sharded
        had_some = any(mark is not None for mark in self._gradient_marks or ())
        return had_some and all(parameter.grad is None for parameter in self.trained)

    def changes_since_last_call(self) -> Contents:
        return changes_between(self._last_contents, self.reach.read())

    def _marks_of_gradients(self) -> list[Any]:
        return marks_of([parameter.grad for parameter in self.trained], by_value=self.by_value)

    def look_for_edits(self, *, of_weights: bool = True) -> None:
        if self._gradient_marks is not None:
            self._compare(self._gradient_marks, self._marks_of_gradients(), GRADIENTS_EDITED)
        if self._weight_marks is not None and of_weights:
            self._compare(self._weight_marks, marks_of(self._tensors, by_value=self.by_value), WEIGHTS_EDITED)

    def _compare(self, before: list[Any], now: list[Any], edit: str) -> None:
        if before != now:
            self.edits.add(edit)
            if self.by_value and [mark and mark[:-1] for mark in before] == [mark and mark[:-1] for mark in now]:
                self.patterns.hidden_edits.add(edit)

    def all_edits(self) -> set[str]:
        is_stale = self._stale is not None and bool(self._stale.any()) and bool(self.lasting_gradients())
        return self.edits | self.patterns.hidden_edits | ({GRADIENTS_EDITED} if is_stale else set())

    def before_rescaling(self, rescaling: Rescaling) -> None:
        self.look_for_edits(of_weights=False)
        self.edits |= set() if rescaling.again else {GRADIENTS_EDITED}
        if self.by_value and rescaling.norm is not None and rescaling.measured is not None:
            used, measured = whole(rescaling.norm), whole(rescaling.measured)
            if used.isfinite() and not used.float().isclose(measured.to(used).float(), rtol=1e-6, atol=0):
                self.patterns.hidden_edits.add(GRADIENTS_EDITED)
        if rescaling.norm is not None and not self.before_clip and not math.isfinite(local(rescaling.norm).item()):
            self.before_clip = self.gradient_norms()

    def after_rescaling(self, rescaling: Rescaling) -> None:
        self.rescalings.append(rescaling)
        self._gradient_marks = self._marks_of_gradients()

    def gradient_norms(self) -> dict[Tensor, float]:
        return dict(zip(self.trained, self._norms(self.trained).tolist(), strict=True))

    def _norms(self, parameters: Sequence[Tensor]) -> Tensor:
        elsewhere = self.patterns.local_gradients
        return norms(elsewhere.tensors(parameters) if elsewhere else [p.grad for p in parameters], self.device)

    @torch.no_grad()
    def measure(
        self, parameters: Sequence[Tensor], scale: Tensor | None, losses: Sequence[Tensor], *, is_first_run: bool
    ) -> Tensor:
        """This rank's part of a `Reading`. `scale` is the loss scale that the gradients still carry."""
        device, norm = self.device, self._norm_left_by_clip(parameters) if is_first_run else None
        norm = self._norms(parameters).norm() if norm is None else norm.to(device, self.dtype)
        square = (norm if scale is None else norm / scale.to(device).reshape(())).square()
        clips = [
            local(clip.norm).to(self.dtype).square() for clip in self._clips_of(parameters) if clip.norm is not None
        ]
        unclipped, statistic = total(clips, device) if clips else square, self.statistics.largest()
        parts = torch.ones_like(square), total(losses, device), square, unclipped, statistic
        return torch.stack([part.to(self.dtype) for part in parts])

    def _clips_of(self, parameters: Iterable[Tensor]) -> list[Rescaling]:
        wanted = set(map(id, parameters))
        return [r for r in self.rescalings if r.kind == CLIP_BY_NORM and not wanted.isdisjoint(map(id, r.parameters))]

    def _norm_left_by_clip(self, parameters: Sequence[Tensor]) -> Tensor | None:
        """A clip has just read every gradient. If nothing has touched them since, they need not be read again."""
        clip = self.rescalings[-1] if self.rescalings else None
        if clip is None or clip.order != 2 or clip.norm is None or self.by_value or self.ranks.is_sharded:
            return None
        self.look_for_edits(of_weights=False)
        is_whole = set(map(id, parameters)) <= set(map(id, clip.parameters))
        is_sure = (
            is_whole and self.before_clip is None and GRADIENTS_EDITED not in self.edits | self.patterns.hidden_edits
        )
        return clip.norm.clamp(max=clip.limit) if is_sure else None

    def parameters(self) -> list[Tensor]:
        """Those of the model too. A NaN that stays in a gradient which no optimizer clears would spoil every clip."""
        every = (*self.trained, *self.run.model.parameters())
        return list({id(parameter): parameter for parameter in every if parameter.is_leaf}.values())
