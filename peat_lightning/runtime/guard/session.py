"""A `Guard` at work in one run: it reads the tripwire before each optimizer step, and acts on what a replay shows."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from peat_lightning.runtime.guard.incidents import Incidents
from peat_lightning.runtime.guard.inquiry import Answer, Inquiry
from peat_lightning.runtime.guard.naming import Named
from peat_lightning.runtime.guard.passes import MicroBatch, copied
from peat_lightning.runtime.guard.replay import LOSS, WHOLE, Model, Step
from peat_lightning.runtime.guard.state import Circumstances, Variables
from peat_lightning.runtime.guard.tripwire import Tripwire, norms
from peat_lightning.runtime.intercept.attachment import Attachment
from peat_lightning.runtime.intercept.compilation import compiling_again, is_eager
from peat_lightning.runtime.intercept.handling import Plan
from peat_lightning.runtime.run import Position, Run
from peat_lightning.runtime.session import Origin, Session
from peat_lightning.support.messages import RunStopped, log, warn
from peat_lightning.support.names import printable
from peat_lightning.support.torch_names import version_of

MOST_SKIPS = 10
#: A scaler that has halved its scale so often, or to 1, will not find one that fits.
_MOST_OVERFLOWS = 30
_FAILED = "the guard failed in a step"


@dataclass
class Counts:
    #: Optimizer steps; those that tripped the wire; and those that ran again, audits included.
    steps: int = 0
    trips: int = 0
    replayed: int = 0


class GuardSession(Session):
    def __init__(
        self, run: Run, origin: Origin, path: Path, audit_every: int | None, max_bytes: int, counts: Counts
    ) -> None:
        super().__init__(run, origin)
        self.observed, self._audit_every, self._counts = [], audit_every, counts
        self._model, self._tripwire, self._incidents = Model(run), Tripwire(), Incidents(path, max_bytes)
        self._number, self._skips, self._overflows, self._usual_calls = run.first_step, 0, 0, 1
        self._earlier: list[MicroBatch] = []
        self._hooks, self._is_calling, self._cannot_replay, self._is_unsteady = ExitStack(), False, False, False
        self._warned: set[str] = set()
        self._begin_step()
        self._model.buffers.take()
        # A loop may step other optimizers than the one that ends its step.
        self._hooks.enter_context(register_optimizer_step_pre_hook(torch.compiler.disable(self._before_update)))

    def _begin_step(self) -> None:
        self._step: Step | None = None
        self._readings: Tensor | None = None
        self._answer: Answer | None = None
        self._is_checked = self._skipping = self._was_eager = self._is_counted = False
        #: The gradients as the last micro-batch left them, by identity and version. None once others changed them.
        self._left: list[tuple[int, int]] | None = []
        self._carried: tuple[list[Tensor], Tensor] | None = None

    def expects(self, position: Position) -> bool:
        return False

    def plans(self, position: Position, batch: Any) -> list[Plan]:
        self._number = position.step
        return []

    def close(self, *, finished: bool) -> None:
        self._hooks.close()

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], *, is_last: bool | None) -> Any:
        """A plain loop does not say which micro-batch is the last, so a step is taken to be as long as the last one."""
        step = None
        with self.guard(_FAILED):
            step = None if self._cannot_replay else self._entered(function, args, kwargs, is_loop=is_last is None)
        if step is None:
            self._step = None
            return function(*args, **kwargs)
        self._is_calling = True
        try:
            with step.passes.watching():
                returned = function(*args, **kwargs)
        except BaseException:
            self._begin_step()  # the loop may drop the batch and go on
            raise
        finally:
            self._is_calling = False
        if self._step is step:
            self._left = self._left if self._left is None or is_last is not None else self._versions()
            if is_last or (is_last is None and len(step.batches) >= self._usual_calls):
                return self._check(returned)
        return returned

    def _entered(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], *, is_loop: bool) -> Step:
        if self._step is None:
            self._step = Step(self._model)
            if is_loop and (old := [own for own in self._model.gradients().values() if own is not None][:4]):
                self._carried = old, norms(old, self._model.device).sum()
        elif is_loop and self._left != self._versions():
            self._left = None
        circumstances = Circumstances(self._model.device, self._model.switches)
        self._step.batches.append(MicroBatch(function, copied((args, kwargs)), Variables(function), circumstances))
        self._is_checked, self._was_eager = False, self._was_eager or is_eager()
        return self._step

    def _versions(self) -> list[tuple[int, int]]:
        return [(id(own), version_of(own)) for own in self._model.gradients().values() if own is not None]

    def _before_update(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Lightning runs the micro-batch inside the step, as its closure."""
        held = set(self._model.parameters.values())
        if not any(own in held for group in optimizer.param_groups for own in group["params"]):
            return None
        if self._is_calling:
            self._cannot_replay, self._step = True, None
            self._say_once("the optimizer steps inside run.call; call it after, so that a step can be run again")
        if (closure := args[1] if len(args) > 1 else kwargs.get("closure")) is None:
            return self._settle()

        def settled() -> Any:
            returned = closure()
            self._settle()
            return returned

        return ((args[0], settled, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": settled})

    def _settle(self) -> None:
        """An optimizer passes over a parameter with no gradient, and leaves its state alone."""
        if not self._is_checked or self._step is None:
            self._check(None)
        for parameter in self._model.parameters.values() if self._skipping else ():
            parameter.grad = None
        self._left = None  # the weights move now, so no later call can be replayed with these

    def end_step(self) -> None:
        if not self._is_checked and self.run.scaler() is not None:  # it has skipped the optimizer's step
            self._check(None)
        with self.guard(_FAILED):
            self._conclude()
        answer, step = self._answer, self._step
        self._skips = self._skips + 1 if self._skipping and answer else 0
        self._usual_calls = len(step.batches) if step else 1
        self._number, self._counts.steps = self._number + 1, self._counts.steps + 1
        self._begin_step()
        if step is None:
            self._model.buffers.take()
        if self._skips >= MOST_SKIPS and answer and answer.named:
            cause = printable(f"{answer.named.cause}: {answer.named.message}")
            raise RunStopped(
                f"the guard has skipped {MOST_SKIPS} steps in a row, and stops the run. The cause is {cause}"
            )

    def drop_step(self) -> None:
        self._begin_step()

    def _conclude(self) -> None:
        if self._skipping:
            self._step.undo() if self._step else self._model.buffers.put_back()
        elif self._readings is not None:
            self._tripwire.learn(self._readings)
            self._earlier = self._step.batches if self._step and not self._answer else self._earlier
            self._overflows = 0
        if self._answer and self._answer.named:
            self._report(self._answer, self._answer.named)

    def _check(self, returned: Any) -> Any:
        """Returns what the last micro-batch should."""
        self._is_checked = True
        with self.guard(_FAILED):
            readings = self._model.readings(self._step.passes if self._step else None)
            flags = torch.stack([self._tripwire.trips(readings).any(), ~readings.isfinite().all()]).to(torch.uint8)
            if self.run.world_size > 1 and dist.is_initialized():
                dist.all_reduce(flags, dist.ReduceOp.MAX)
            (has_tripped, is_spoilt), self._readings = flags.tolist(), readings  # the step's one wait for the device
            if is_spoilt:
                self._readings, self._skipping, self._answer = None, True, self._unexplained(readings)
            if (has_tripped or self._is_audited()) and not self._is_explained(is_spoilt) and self._can_replay():
                self._counts.trips += has_tripped and not self._is_counted
                self._counts.replayed += not self._is_counted
                self._is_counted = True
                with self.guard("a step could not be run again, so the guard only skips it if it is not finite"):
                    returned = self._inquire(returned)
            elif self._step is None:
                cannot = "the guard skips a step that is not finite, and cannot repair it or name its cause"
                self._say_once(f"{cannot}: {self.run.why_no_replay}")
            self._leave_to_the_scaler(readings) if self._skipping and self.run.scaler() is not None else None
        return returned

    def _is_audited(self) -> bool:
        """DDP reorders its sums after its first step, and an observed step of a compiled model has run eagerly."""
        is_due = self._audit_every is not None and (self._number + 1) % self._audit_every == 0
        return is_due and not self._was_eager and not (self.run.world_size > 2 and self._number == self.run.first_step)

    def _is_explained(self, is_spoilt: bool) -> bool:
        """While a scaler is finding its scale, each step overflows."""
        return is_spoilt and 0 < self._overflows < _MOST_OVERFLOWS and self.run.loss_scale() > 1

    def _can_replay(self) -> bool:
        """Only if the micro-batches alone have made the gradients, and nothing has clipped them yet."""
        if self._step is None:
            return False
        is_own = self._left is not None and (not self._left or self._left == self._versions())
        if self._carried and self._carried[1].item():
            is_own &= not any(own is self._carried[0][0] for own in self._model.gradients().values())
        if not (is_own := all(self.run.together(lambda: is_own))):
            self._say_once("a step's gradients were changed outside run.call, so the guard could not run it again")
        return is_own

    def _inquire(self, returned: Any) -> Any:
        assert self._step is not None
        step, first = self._step, self._model.fingerprint(self._step.passes)
        for peer in self.peers():  # a fault strikes a step once, and a recorder keeps it once
            peer.release()
        with step.replaying(self._as_the_model_is) as replays:
            inquiry = Inquiry(step, replays, self._tripwire, first)
            answer = inquiry.answer(self._earlier, may_round_otherwise=self._was_eager or self._is_unsteady)
        self._is_unsteady |= inquiry.is_unsteady
        self._skipping, self._answer = not answer.is_finite, answer if answer.named else self._answer
        self._left = self._left and self._versions()
        if replays.is_adopted and replays.last:
            step.passes, self._readings = replays.last, self._model.readings(replays.last)
            return replays.last.returned
        return returned

    @contextmanager
    def _as_the_model_is(self, micro_batch: int) -> Iterator[None]:
        """A swapped kernel belongs to the model, and stays for the replay."""
        attachment, position = Attachment(self.run), self.position or Position(self._number, 0, 0, 0, self._number)
        plans = [
            plan for peer in self.peers() for plan in peer.lasting_plans(replace(position, micro_batch=micro_batch))
        ]
        with ExitStack() as inside:
            if plans:
                inside.callback(attachment.detach)
                attachment.attach(plans)
            elif is_eager():  # the step was observed or struck, and a clean one would have run compiled
                inside.enter_context(compiling_again())
            yield

    def _unexplained(self, readings: Tensor) -> Answer:
        finite = zip(self._model.reading_names(), readings.isfinite().tolist(), strict=True)
        spoilt = [name for name, is_finite in finite if not is_finite and name != WHOLE]
        name = spoilt[-1] if spoilt else "a gradient on another rank"
        what, layer = f"the gradient of {name}" if name in self._model.parameters else name, name.rpartition(".")[0]
        return Answer(
            Named("unknown", None if name == LOSS else layer, f"{what} is not finite"), self.run.rank, None, False
        )

    def _leave_to_the_scaler(self, readings: Tensor) -> None:
        """It must find an infinity, or it would step. An overflow of its own making is no incident."""
        named, statistics = self._answer and self._answer.named, readings[2 + len(self._model.parameters) :]
        is_scales = bool(named and (named.cause == "unknown" or (named.cause, named.phase) == ("overflow", "backward")))
        is_scales &= all(self.run.together(lambda: bool(readings[0].isfinite() and statistics.isfinite().all())))
        self._overflows = self._overflows + 1 if is_scales else 0
        if is_scales and self._overflows <= _MOST_OVERFLOWS and self.run.loss_scale() > 1:
            self._skipping, self._answer = False, None
        elif (gradient := next((own for own in self._model.gradients().values() if own is not None), None)) is not None:
            gradient.fill_(math.inf)

    def _report(self, answer: Answer, named: Named) -> None:
        number, folder = self.origin.step + self._number, None
        action = "skipped" if self._skipping else "repaired" if named.cause == "transient" else "kept"
        rank = f" on rank {answer.rank}" * (self.run.world_size > 1 and answer.rank is not None)
        line = printable(f"step {number} {action}{rank}: {named.message}")
        if self.run.rank == 0:
            log.warning(line)
        if self._step and self.run.rank == (answer.rank or 0):
            with self.guard("an incident's batch or call could not be saved"):
                call = answer.guilty and (named.layer or "model", answer.guilty)
                folder = self._incidents.keep(
                    number, self.run.rank, [own.tensors() for own in self._step.batches], call
                )
                if folder is None:
                    self._say_once(
                        "the guard's folder has reached max_bytes, so incidents are listed without their batch"
                    )
        folder = next(filter(None, self.run.together(lambda: folder)), None)
        if self.run.rank == 0:
            row = {"step": number, "action": action, "rank": answer.rank, "folder": folder}
            self._incidents.add(
                row | {name: getattr(named, name) for name in ("cause", "layer", "op", "phase", "message")}
            )
            self._mark(f"guard/{named.cause}", line)

    def _mark(self, tag: str, line: str) -> None:
        axis = self.position.axis if self.position else self._number
        if writer := self.run.open_tensorboard():
            writer.add_scalar(tag, 1.0, axis)
            writer.add_text("guard/incidents", f"    {line}", axis)  # as a code block, so that it is not Markdown
            writer.flush()
        for peer in self.peers():
            peer.mirror({tag: 1.0}, axis) if peer.mirrors else None
        self.run.log_elsewhere({tag: 1.0}, axis)

    def _say_once(self, message: str) -> None:
        if message not in self._warned and self.run.rank == 0:
            self._warned.add(message)
            warn(message)
