"""`check_model`. For a changed copy it runs both models once, and judges each module that differs, and the whole."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.checks.model.cases import overwriting_harms, ruling_on, run_the_same_ops
from peat_lightning.checks.model.constants import constant_parameters, moved
from peat_lightning.checks.model.first_runs import Batch, fingerprint, watch_changed, watch_reference
from peat_lightning.checks.model.memory_limit import require_memory_for_copies, require_memory_for_the_whole
from peat_lightning.checks.model.model_pair import Side, changed_ties, copy_of, is_compiled, names_in, overwritten
from peat_lightning.checks.model.module_calls import Kept, ModuleCall, ModuleCallRecorder
from peat_lightning.checks.model.parts import Part
from peat_lightning.checks.model.port.check import check_port
from peat_lightning.checks.model.promises.check import WAIVERS, check_promises
from peat_lightning.checks.model.ruling import Ledger
from peat_lightning.checks.model.summary import summarise
from peat_lightning.checks.options import Choices, parse_allowance, parse_choices
from peat_lightning.checks.subjects import device_of
from peat_lightning.interpreter.launches import Launches
from peat_lightning.interpreter.running import launching
from peat_lightning.ops.running import current_autocast
from peat_lightning.step.foreign_patches import Patches
from peat_lightning.step.module_calls import called_as
from peat_lightning.step.state import Generators
from peat_lightning.support.flags import full_fp32, narrowing_flags
from peat_lightning.support.messages import PeatError, listing, one_line
from peat_lightning.support.progress import progress_bar
from peat_lightning.support.threads import one_at_a_time
from peat_lightning.support.torch_names import as_written, call_of, compiler_of
from peat_lightning.support.work import Device, Progress, choose_device
from peat_lightning.verdict.conclude import INTERPRETED
from peat_lightning.verdict.decide import checking_on
from peat_lightning.verdict.findings import Label
from peat_lightning.verdict.verdict import Verdict, asserting

Change = Callable[[Any], Any]


@one_at_a_time
def check_model(
    model: nn.Module,
    change: Change | nn.Module | None = None,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    causal: bool | None = None,
    strict: bool = False,
    allow: Choices = (),
    device: Device = None,
    progress: Progress = None,
) -> Verdict:
    """Judges a model on one batch: against its own promises, against a changed copy, or against a port.

        check_model(model, kwargs=batch)  # does it see the future, its padding, or the wrong cache?
        check_model(model, torch.compile, kwargs=batch)  # which module did a change break?
        check_model(model, my_port, args=(ids,))  # where do two implementations part?

    The model, its gradients, the random state and whatever `change` patches globally are as they were afterwards.

    Args:
        model: The reference, in the mode that you train it in. Its dropout is turned off.
        change: Takes a copy of the model. Returns the changed one, or None after changing it in place.
            Or a module, which is another implementation with the same weights. With neither, the promises are judged.
        args: The batch, as the model's positional arguments.
        kwargs: The batch, as its keywords. If the model returns a `loss`, the gradients are that loss's.
        causal: Whether no position may see a later one. It is needed only where the model's class does not say.
        strict: For a changed copy, as for `check_kernel`.
        allow: For a changed copy, as for `check_kernel`. Or the names of promises that the model need not keep.
        device: The default is the model's.
        progress: Called with the steps done and their total. The default is a bar, on a terminal.
    """
    _require_valid(model, change, args, kwargs, causal)
    chosen = choose_device(device or device_of(args, kwargs, model), "cpu")
    if change is None or isinstance(change, nn.Module):
        return _without_a_twin(model, change, (tuple(args), dict(kwargs or {})), causal, strict, allow, chosen)
    allowance, flags = parse_allowance(allow, strict), list(narrowing_flags(chosen, torch.float32))
    batch = Batch(tuple(args), dict(kwargs or {}), chosen, current_autocast(chosen))
    with ExitStack() as inside:
        inside.enter_context(checking_on(chosen))
        inside.enter_context(full_fp32())  # TF32 that was on before is no fault of the change's
        progress = progress or inside.enter_context(progress_bar(f"Checking {type(model).__name__}"))
        inside.callback(gc.collect)  # the two copies of the model lie in cycles
        launches = Launches()
        verdict = summarise(_compare(model, change, batch, allowance, progress, launches), allowance, chosen, flags)
    return replace(verdict, title=verdict.title + INTERPRETED * bool(launches.count))


assert_model = asserting(check_model)


def _require_valid(model: object, change: object, args: object, kwargs: object, causal: object) -> None:
    if not isinstance(model, nn.Module):
        raise PeatError(f"model is a {type(model).__name__}; give a module, or check a function with check_kernel")
    if causal not in (None, True, False) or (causal is not None and change is not None):
        raise PeatError(f"causal={causal!r} is not valid; it is True or False, for a model that is checked alone")
    if change is not None and not callable(change):
        raise PeatError(f"change is a {type(change).__name__}; give a function that changes a model, or a port")
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        raise PeatError("args must be a tuple, such as (x,), and kwargs a dict; give the batch as the model takes it")


def _without_a_twin(
    model: nn.Module,
    port: nn.Module | None,
    batch: Any,
    causal: bool | None,
    strict: bool,
    allow: Choices,
    device: torch.device,
) -> Verdict:
    if strict or (port is not None and allow):
        what = "promises" if port is None else "a port"
        raise PeatError(f"{'strict' if strict else 'allow'} does not apply to {what}; leave it out")
    if port is model:
        raise PeatError("the port is the model itself; give another implementation, or leave it out")
    waivers, launches = parse_choices("allow", allow, WAIVERS), Launches()
    require_memory_for_copies(model, device)
    with ExitStack() as inside:
        inside.enter_context(checking_on(device))
        inside.enter_context(full_fp32())
        inside.enter_context(progress_bar(f"Checking {type(model).__name__}"))
        inside.callback(Generators(device).put_back)
        inside.callback(gc.collect)
        inside.enter_context(launching(launches, fake_cuda=False) if device.type == "cpu" else nullcontext())
        if port is not None:
            return check_port(model, port, batch, device)
        return check_promises(model, batch[0], batch[1], causal, waivers, device)


def _changed(reference: Side, change: Change, batch: Batch) -> Side:
    model, patches, before = copy_of(reference.model), Patches(reference.model), fingerprint(reference, batch)
    earlier = names_in(model)
    try:
        with patches.noted():
            returned = change(model)
    except Exception as error:
        raise PeatError(f"change raised ({one_line(error)[:300]}); fix it") from error
    if not isinstance(returned, nn.Module | None):
        raise PeatError(f"change returned a {type(returned).__name__}; return the changed module, or None")
    if fingerprint(reference, batch) != before:
        raise PeatError(
            "the reference computes something else since change ran, which altered a table, a flag or the original "
            "model; have it change only the model that it is given, or functions and classes"
        )
    changed = Side(model if returned is None else returned, patches.applied, reference, earlier)
    changed.share_parameters(reference, among=earlier)
    return changed


def _compare(
    model: nn.Module, change: Change, batch: Batch, allowance: Allowance, progress: Progress, launches: Launches
) -> Ledger:
    require_memory_for_copies(model, batch.device)
    copy = copy_of(model) if device_of(model) == batch.device else copy_of(model).to(batch.device)
    reference = watch_reference(Side(copy, as_written), batch)
    require_memory_for_the_whole(reference, batch.device)
    changed = _changed(reference.side, change, batch)
    own_writes = set(overwritten(model, copy))  # as an embedding with max_norm makes
    with launching(launches, fake_cuda=False) if batch.device.type == "cpu" else nullcontext():
        ledger = _watched(reference, changed, batch)
        names = constant_parameters(reference.side, changed) if ledger.root else []
        with moved(names, reference.side, changed):
            if names:
                ledger = _watched(watch_reference(reference.side, batch), changed, batch)
                ledger.moved = names
            del reference  # it holds a pass's activations
            if ledger.root:
                _judge(ledger, ledger.root, batch, allowance, progress)
    ledger.findings += (Label().finding("out_of_bounds", "fail", message) for message in launches.strays)
    if names := [name for name in overwritten(model, copy) if name not in own_writes]:
        message = f"the changed model writes over {listing(names, most=4)} in its forward or backward pass"
        ledger.findings.append(Label().finding("mutation", "fail", message))
    return ledger


def _watched(reference: ModuleCallRecorder, changed: Side, batch: Batch) -> Ledger:
    """It has no root if the modules cannot be compared. Its findings then say why."""
    ledger = Ledger(reference, changed)
    ledger.findings += filter(None, [reference.not_finite])
    ties = changed_ties(reference.side.model, changed.model)
    ledger.findings += (Label().finding("tie", "fail", text) for text in ties)
    if not ledger.findings and (watched := watch_changed(changed, reference, batch, ledger.findings)):
        ledger.root = watched.root
    return ledger


def _judge(ledger: Ledger, root: ModuleCall, batch: Batch, allowance: Allowance, progress: Progress) -> None:
    reference, changed = ledger.reference, ledger.changed
    _judge_modules(ledger, changed, root, allowance, progress)
    whole = Part(reference.side, changed, root, is_whole=True)
    if not compiler_of(changed.model):  # the whole needs the memory more, unless blocks are compiled later
        for module_call in (*root.walk(), *reference.root.walk()):
            module_call.given, module_call.returned = Kept(), Kept()
    if not ledger.has_blamed:  # otherwise the whole is wrong for a reason that is known
        ledger.harms = bool(ledger.overwriters) and overwriting_harms(whole, ledger.overwriters)
        if not ledger.harms or "mutation" in allowance.allow:
            ledger.add(whole, *ruling_on(whole, len(ledger.modules), allowance))
    if ledger.is_identical and not ledger.classes:
        if fingerprint(reference.side, batch)[1] == fingerprint(changed, batch)[1] and run_the_same_ops(whole):
            message = (
                "the changed model runs the same ops as the original; make sure that change alters the copy that "
                "it is given"
            )
            ledger.findings.append(Label().finding("unchanged", "inconclusive", message))
    elif not ledger.whole_passes and (compiled := compiler_of(changed.model)):
        with _in_blocks(*compiled):
            blocks = Side(compiled[0], changed.world, reference.side)
            if watched := watch_changed(blocks, reference, batch, []):
                _judge_modules(ledger, blocks, watched.root, allowance, progress)


def _judge_modules(ledger: Ledger, changed: Side, root: ModuleCall, allowance: Allowance, progress: Progress) -> None:
    module_calls = [
        module_call
        for module_call in root.innermost_first()
        if module_call.twin and (module_call.name or not is_compiled(module_call.module))
    ]
    for done, module_call in enumerate(module_calls):
        part = Part(ledger.reference.side, changed, module_call)
        # A child that runs inside its parent would get it blamed too, unless the parent may make up for it.
        if not any(ledger.is_wrong(child) and not child.is_doubtful for child in part.inside):
            ledger.add(part, *ruling_on(part, len(ledger.modules), allowance))
        if progress:
            progress(done + 1, len(module_calls) + 1)


@contextmanager
def _in_blocks(model: nn.Module, compiler: Callable[[Any], Any]) -> Iterator[None]:
    """In here the model's repeated blocks, and the layers outside them, are each compiled alone."""
    with called_as(model, None), ExitStack() as compiled:
        for block in dict.fromkeys(_blocks(model)):
            compiled.enter_context(called_as(block, compiler(call_of(block))))
        yield


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    lists = (nn.ModuleList, nn.Sequential)
    for child in module.children():
        is_block = isinstance(module, lists) and not isinstance(child, lists)
        yield from [child] if is_block or not any(True for _ in child.children()) else _blocks(child)
