"""A step whose optimizer has not moved the weights yet, and which can therefore be run again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from peat_lightning.runtime.guard.passes import Fingerprint, MicroBatch, Passes, copied
from peat_lightning.runtime.guard.state import Attributes, Buffers
from peat_lightning.runtime.guard.tripwire import norms
from peat_lightning.runtime.run import Run
from peat_lightning.support.tensors import is_real
from peat_lightning.support.torch_names import as_written, by_plain_name, is_ddp, plain_name, reshard, sync_switches

LOSS, WHOLE = "the loss", "the whole gradient"
#: Gets a micro-batch and the copy of its arguments that is about to run.
Around = Callable[[MicroBatch, Any], AbstractContextManager[object]]


class Model:
    """What the guard reads of the run's model in each step."""

    def __init__(self, run: Run) -> None:
        self.run, self.modules = run, list(run.model.modules())
        self.names = {module: plain_name(name) for name, module in run.model.named_modules()}
        reshard(run.model)
        self.parameters: dict[str, nn.Parameter] = by_plain_name(run.model.named_parameters())
        optimized = (own for each in run.optimizers() for group in each.param_groups for own in group["params"])
        held = set(self.parameters.values())
        self.parameters |= {f"the optimizer's tensor {i}": own for i, own in enumerate(optimized) if own not in held}
        self.device = next(iter(self.parameters.values()), torch.empty(0)).device
        self.buffers, self.switches = Buffers(run.model), list(sync_switches(run.wrapped_model()))
        self.aliases_gradients = any(
            is_ddp(own) and own.gradient_as_bucket_view for own in run.wrapped_model().modules()
        )
        self.layers = {own: name for own, name in self.names.items() if next(own.parameters(False), None) is not None}
        self.layers = {own: name for own, name in self.layers.items() if not isinstance(own, torch.jit.ScriptModule)}

    def passes(self, *, sizes: bool = False) -> Passes:
        """A hook would change what the compiler fuses, and so the run's roundings."""
        layers = self.layers if sizes or not self.run.compiled else {}
        return Passes(layers, sees_own_gradients=self.run.world_size > 1, sizes=sizes)

    def gradients(self) -> dict[str, Tensor | None]:
        return {name: parameter.grad for name, parameter in self.parameters.items()}

    def statistics(self) -> dict[str, Tensor]:
        """A running statistic harms only evaluation, so no gradient shows it."""
        return {name: own for name, own in self.buffers.now().items() if "running_" in name and is_real(own)}

    def reading_names(self) -> list[str]:
        return [LOSS, WHOLE, *self.parameters, *self.statistics()]

    def readings(self, passes: Passes | None) -> Tensor:
        gradients = norms(list(self.gradients().values()), self.device)
        loss = passes.loss(self.device).abs() if passes else gradients.new_zeros(())
        scaled, scaler = torch.cat([loss[None], gradients.norm()[None], gradients]), self.run.scaler()
        if scaler is not None and scaler.is_enabled():
            scaled = scaled / scaler.scale(scaled.new_ones(()))  # `get_scale` would wait for the device
        return torch.cat([scaled, norms(list(self.statistics().values()), self.device)])

    def fingerprint(self, passes: Passes) -> Fingerprint:
        return Fingerprint.of(passes, self.gradients() | self.statistics(), self.readings(passes))


class Step:
    def __init__(self, model: Model) -> None:
        self.model, self.passes = model, model.passes()
        self.batches: list[MicroBatch] = []
        self._attributes = Attributes([*model.modules, *model.run.keepers_of_logs()])
        model.buffers.take()

    @contextmanager
    def replaying(self, around_each: Callable[[int], AbstractContextManager[object]]) -> Iterator["Replays"]:
        """At the end all is as it was, unless the last replay was adopted."""
        model, rebound = self.model, self._attributes.rebound_tensors()
        after, gradients = Buffers(model.run.model).take(), model.gradients()
        values = {name: own.clone() for name, own in gradients.items() if own is not None and model.aliases_gradients}
        replays, variables = (
            Replays(self, around_each),
            [own for b in self.batches for own in b.variables.values.values()],
        )
        try:
            with self._attributes.kept(variables), model.run.muted():
                yield replays
                carried = [(table, name, table[name]) for table, name, _ in rebound]
        except BaseException:
            replays.is_adopted = False
            raise
        finally:
            for name, parameter in model.parameters.items():
                if not replays.is_adopted:
                    parameter.grad = gradients[name].copy_(values[name]) if name in values else gradients[name]  # type: ignore[union-attr]
                elif parameter.grad is None and gradients[name] is not None:  # the loop zeroes them in place
                    parameter.grad = torch.zeros_like(parameter)
            None if replays.is_adopted else after.put_back()
        for table, name, value in carried if replays.is_adopted else ():
            table[name] = value

    def rewind(self) -> None:
        self._attributes.rewind()
        self.model.buffers.put_back()
        for parameter in self.model.parameters.values():
            parameter.grad = None

    def undo(self) -> None:
        """For a step that is skipped."""
        self.model.buffers.put_back()
        for table, name, before in self._attributes.rebound_tensors():
            table[name] = before


class Replays:
    def __init__(self, step: Step, around_each: Callable[[int], AbstractContextManager[object]]) -> None:
        self._step, self._around_each = step, around_each
        self.is_adopted = False
        self.last: Passes | None = None

    def run(self, passes: Passes, batches: Sequence[MicroBatch] = (), around: Around | None = None) -> Passes:
        """With `around`, which looks inside the model, nothing runs compiled."""
        self._step.rewind()
        self.last = passes
        for index, batch in enumerate(batches or self._step.batches):
            args, kwargs = arguments = copied(batch.arguments)
            with ExitStack() as inside:
                for context in (batch.circumstances.again(), batch.variables.again(), self._around_each(index)):
                    inside.enter_context(context)
                inside.enter_context(passes.watching())
                for context in (as_written(), around(batch, arguments)) if around else ():
                    inside.enter_context(context)
                passes.returned = batch.function(*args, **kwargs)
        return passes

    def fingerprint(self) -> Fingerprint:
        return self._step.model.fingerprint(self.run(self._step.model.passes()))
