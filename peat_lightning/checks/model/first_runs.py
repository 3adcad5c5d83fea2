"""The first run of each model, which turns its dropout off and shows how its modules are called."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.checks.model.model_pair import Side
from peat_lightning.checks.model.module_calls import OUTPUT, ModuleCall, ModuleCallRecorder, snapshot
from peat_lightning.checks.subjects import device_for, device_of
from peat_lightning.ops.running import alias, under_autocast
from peat_lightning.ops.trees import map_leaves, named_tensors
from peat_lightning.recording.tensors import checksum, host_values
from peat_lightning.step.module_calls import without_checkpointing
from peat_lightning.support.messages import PeatError, listing, one_line
from peat_lightning.support.randomness import private_generator
from peat_lightning.support.tensors import like
from peat_lightning.support.torch_names import without_recompile_limit
from peat_lightning.verdict.crashes import breach_for, supervised
from peat_lightning.verdict.findings import Finding, Label
from peat_lightning.verdict.judge.ruling import finding_for


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device
    autocast: torch.dtype | None

    def through(self, side: Side, call: Any) -> Any:
        """On copies of the batch and of the model's buffers."""

        def copied(name: str, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return snapshot(leaf)
            copy = like(leaf.to(device_for(leaf, self.device, is_placed)), leaf)
            return alias(copy.requires_grad_()) if leaf.requires_grad else copy

        is_placed = device_of(self.args, self.kwargs).type != "cpu"
        args, kwargs = map_leaves(copied, (self.args, self.kwargs), "")
        buffers = {name: t.clone() for name, t in side.tensors.items() if not isinstance(t, nn.Parameter)}
        with side.world(), side.holding(buffers), without_checkpointing(), under_autocast(self.device, self.autocast):
            return call(*args, **kwargs)


def watch_reference(side: Side, batch: Batch) -> ModuleCallRecorder:
    spoilt: set[Tensor] = set()
    try:
        watcher, returned = _without_dropout(side, batch, None)
        outputs = {name: t for name, t in named_tensors(returned, OUTPUT).items() if t.requires_grad}
        if not outputs:
            raise PeatError("no output of the model has a gradient; unfreeze a parameter, and return a tensor")
        with _noting_spoilt(side.model, spoilt):
            if (loss := outputs.get(f"{OUTPUT}.loss")) is not None:
                loss.backward(torch.ones_like(loss))
            else:
                generator = private_generator()
                drawn = [torch.randn(t.shape, generator=generator, device="cpu").to(t) for t in outputs.values()]
                torch.autograd.backward(list(outputs.values()), drawn)
    except PeatError:
        raise
    except Exception as error:
        raise PeatError(f"the model raises on the batch ({one_line(error)[:300]}); fix args or kwargs") from error
    watcher.not_finite = _where_not_finite(watcher, [loss] if loss is not None else [], spoilt)
    return watcher


@contextmanager
def _noting_spoilt(model: nn.Module, spoilt: set[Tensor]) -> Iterator[None]:
    """Collects the parameters whose gradient is not finite. No gradient is kept."""

    def note(parameter: Tensor) -> None:
        spoilt.update([parameter] * _any_not_finite([parameter.grad]))
        parameter.grad = None

    with ExitStack() as hooks:
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(note))
        yield


def _any_not_finite(tensors: Iterable[Tensor | None]) -> bool:
    dense = (tensor.to_dense() for tensor in tensors if tensor is not None)
    return not all(tensor.sum().isfinite() or tensor.isfinite().all() for tensor in dense)  # the sum is far quicker


def _where_not_finite(watcher: ModuleCallRecorder, losses: list[Tensor], parameters: set[Tensor]) -> Finding | None:
    """An infinity among other outputs may be a masked logit. In the loss or a gradient, it leaves nothing to judge."""
    bad = _any_not_finite

    def outputs(module_call: ModuleCall) -> list[Tensor]:
        return [module_call.returned.tensors[name] for name in module_call.returned.requires_grad]

    def has_bad_gradient(module_call: ModuleCall) -> bool:
        return bad(module_call.given.gradients.values()) or not parameters.isdisjoint(
            module_call.module.parameters(recurse=False)
        )

    module_calls = list(watcher.root.innermost_first())
    if bad(losses) or any(output.isnan().any() for output in outputs(watcher.root)):
        module_call, phase = next(module_call for module_call in module_calls if bad(outputs(module_call))), "fwd"
        operands = {**module_call.given.tensors, **dict(module_call.module.named_parameters(recurse=False))}
        causes = [name for name, tensor in operands.items() if tensor.is_floating_point() and bad([tensor])]
        where = "output" + (f", where {listing(causes)} is not finite either" if causes else "")
    elif spoilt := [module_call for module_call in module_calls if has_bad_gradient(module_call)]:
        module_call = next(
            (module_call for module_call in spoilt if not bad(module_call.returned.gradients.values())), spoilt[-1]
        )
        phase, where = "input_grad", "backward pass"
    else:
        return None
    message = (
        f"the reference first gives NaN or infinity in this module's {where}; fix the model or batch, or widen "
        "the dtype"
    )
    return Label(layer=module_call.name).finding("unjudged", "inconclusive", message, phase)


def watch_changed(
    side: Side, reference: ModuleCallRecorder, batch: Batch, findings: list[Finding]
) -> ModuleCallRecorder | None:
    """None if it cannot stand in for the reference. `findings` then says why."""
    run = partial(_without_dropout, side, batch, reference)
    try:
        with without_recompile_limit():
            watcher, _ = supervised("the changed model", run)
    except PeatError:
        raise
    except (Exception, SystemExit) as error:
        breach = breach_for(error, "fwd", batch.device, Label(), "the batch", run)
        findings.append(finding_for(breach, Label(), Allowance()))
        return None
    outputs = watcher.root.returned.tensors
    for name, gradient in reference.root.returned.gradients.items():
        if name not in outputs or outputs[name].shape != gradient.shape:
            message = f"it returns no {name} of shape {tuple(gradient.shape)}"
            findings.append(Label().finding("shape", "fail", message, "fwd", name))
            return None
    return watcher


def _without_dropout(side: Side, batch: Batch, reference: ModuleCallRecorder | None) -> tuple[ModuleCallRecorder, Any]:
    """Only the modules that draw random numbers leave training mode, so BatchNorm and a fused loss stay in it."""
    while True:
        watcher = ModuleCallRecorder(side, batch.device, reference)
        returned = batch.through(side, watcher.run)
        if not (drawing := [module_call for module_call in watcher.module_calls.values() if module_call.draws]):
            leaves = {getattr(node, "variable", None) for node in _backward_graph(returned)}
            side.trained = {name for name, tensor in side.tensors.items() if tensor in leaves}
            return watcher, returned
        if stubborn := [
            module_call.name or type(module_call.module).__name__
            for module_call in drawing
            if not module_call.module.training
        ]:
            raise PeatError(
                f"{listing(dict.fromkeys(stubborn), most=3)} of the {'changed ' * bool(reference)}model draws random "
                "numbers in eval mode too; set its dropout to 0, or pass the noise as an argument"
            )
        for module_call in drawing:
            module_call.module.training = False
            side.without_dropout.add(module_call.name)


def fingerprint(side: Side, batch: Batch) -> tuple[list[str], Counter[str]]:
    """Its outputs, and the steps of its backward pass."""
    returned = batch.through(side, side.model)
    is_repeatable = batch.device.type == "cpu"  # atomic additions are not
    outputs = named_tensors(returned, OUTPUT).values() if is_repeatable else ()
    digests = [checksum(host_values(output.detach())) for output in outputs]
    return digests, Counter(node.name() for node in _backward_graph(returned))


def _backward_graph(returned: Any) -> set[Node]:
    waiting, seen = [output.grad_fn for output in named_tensors(returned, OUTPUT).values()], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen
