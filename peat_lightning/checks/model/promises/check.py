"""Tries each promise, and says which were kept, which were broken, and which could not be tried."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from peat_lightning.checks.model.calling import HALF, half_dtype_of, in_eval_mode, outputs_of, placed, where_written
from peat_lightning.checks.model.constants import constant_parameters, moved
from peat_lightning.checks.model.model_pair import Side
from peat_lightning.checks.model.promises import kinds
from peat_lightning.checks.model.promises.outputs import Judge, OutputMismatch, leak_map
from peat_lightning.checks.model.promises.pairs import CallPair, Untried
from peat_lightning.checks.model.promises.promise import Promise
from peat_lightning.checks.model.promises.subject import Batch, ModelUnderTest
from peat_lightning.checks.model.promises.training import Result
from peat_lightning.step.state import has_drawn_since, random_state
from peat_lightning.support.messages import PeatError, counted, one_line
from peat_lightning.support.names import modules_in
from peat_lightning.support.progress import doing
from peat_lightning.support.torch_names import as_written, uncompiled, without_autocast
from peat_lightning.verdict.coverage import StageCoverage
from peat_lightning.verdict.findings import NOTE, Finding, Label
from peat_lightning.verdict.verdict import LEAK, Verdict

PROMISES: list[Promise] = sorted((module.PROMISE for module in modules_in(kinds)), key=lambda promise: promise.order)
WAIVERS = tuple(promise.name for promise in PROMISES)


class _Outcome(NamedTuple):
    #: None if no part of it could be tried.
    result: Result | None
    untried: str = ""
    pair: CallPair | None = None


def check_promises(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Batch,
    causal: bool | None,
    allow: tuple[str, ...],
    device: torch.device,
) -> Verdict:
    """In FP32 if the model can, since half precision would hide a small leak."""
    with torch.no_grad(), without_autocast(), as_written():
        for widens in (True, False):
            module_args, module_kwargs = placed((args, kwargs), device, widens=widens)
            subject = ModelUnderTest(in_eval_mode(model, device, widens=widens), module_args, module_kwargs, causal)
            try:
                batch = _batch_of(subject)
            except PeatError:
                if not (widens and half_dtype_of(model)):
                    raise
            else:
                break
        steps = (torch.finfo(buffer.dtype).eps for buffer in model.buffers() if buffer.dtype in HALF)
        subject.table_step = max(steps, default=0.0)
        side = Side(subject.model, as_written)
        side.trained = {name for name, tensor in side.tensors.items() if tensor.requires_grad}
        with moved(constant_parameters(side, side), side, side):
            return _verdict(subject, batch, allow, type(uncompiled(model)).__name__, device)


def _batch_of(subject: ModelUnderTest) -> Batch:
    """The longest that the model takes."""
    try:
        subject(subject.given)
    except Exception as error:
        raise PeatError(f"the model raises on the batch ({one_line(error)[:300]}); fix args or kwargs") from error
    if subject.is_causal and subject.batch[subject.stream].dim() < 2:
        raise PeatError(
            f"a causal model needs rows and then positions, and {subject.stream} has one axis; add the other"
        )
    for make in [subject.lengthened] * bool(subject.is_hugging_faces and subject.is_causal) + [lambda: subject.batch]:
        with suppress(Exception):
            subject(batch := make())
            return batch
    return subject.given


def _verdict(subject: ModelUnderTest, batch: Batch, allow: tuple[str, ...], name: str, device: torch.device) -> Verdict:
    state, outputs = random_state(device), outputs_of(subject(batch))
    if has_drawn_since(state, device) and not all(
        map(torch.equal, outputs.values(), outputs_of(subject(batch)).values())
    ):
        return _unjudged(
            name, "it draws random numbers in eval mode too; turn that off, or pass the noise as an argument"
        )
    if not outputs or any(output.isnan().any() for output in outputs.values()):
        return _unjudged(name, "its outputs hold a NaN, or no real number; fix the model or the batch")
    judge = Judge(subject, batch)
    outcomes = {promise: _tried(promise, subject, batch, judge) for promise in PROMISES}
    results = {promise: outcome.result for promise, outcome in outcomes.items() if outcome.result is not None}
    gaps = [f"{promise.name} ({outcome.untried})" for promise, outcome in outcomes.items() if outcome.untried]
    length = batch[subject.stream].shape[1] if subject.is_causal else None
    gaps += [
        f"what lies past a window of {window} (give longer rows)"
        for window in subject.windows[-1:]
        if length and window >= length
    ]
    if subject.is_causal and not subject.is_hugging_faces and not any(result.name == "causality" for result in results):
        why = next(gap for gap in gaps if gap.startswith("causality"))
        return _unjudged(name, f"causal=True was given, and this could not be tried: {why}")
    if not results:
        return _unjudged(name, f"no promise could be tried: {'; '.join(gaps)}")
    broken = {promise: result for promise, result in results.items() if result.used > 1}
    findings = sorted(
        (_finding(*item, subject.model, allow) for item in broken.items()), key=lambda finding: finding.severity == NOTE
    )
    dtype = str(half_dtype_of(subject.model) or "float32").removeprefix("torch.")
    shape = " by ".join(map(str, batch[subject.stream].shape))
    coverage = StageCoverage(
        calls=len(results),
        judged=len(results),
        dtypes=(dtype,),
        device=device.type,
        allowed=allow,
        budget_used=max((result.used for promise, result in results.items() if promise not in broken), default=0.0),
        stages=tuple(promise.name for promise in results),
        scope=(", ".join(promise.name for promise in results), f"on inputs of {shape}, in {dtype} on {device.type}"),
        left_out=tuple(gaps),
    )
    leaks = (
        outcome.pair.leaking
        for promise, outcome in outcomes.items()
        if promise in broken and outcome.pair and outcome.pair.leaking
    )
    moves = dict(leak_map(subject, *leaking)) if (leaking := next(leaks, None)) else {}
    is_a_pass = all(finding.severity == NOTE for finding in findings)
    title = name if is_a_pass else f"{name} breaks {len(broken)} of {counted(len(results), 'promise')}"
    reason = f"it keeps {counted(len(results) - len(broken), 'promise')}" * is_a_pass
    return Verdict(name, findings, coverage, title, reason=reason, _drawings={LEAK: moves} if moves else {})


def _unjudged(name: str, message: str) -> Verdict:
    return Verdict(name, [Label().finding("unjudged", "inconclusive", message)], StageCoverage(), name)


def _finding(promise: Promise, result: Result, model: nn.Module, allow: tuple[str, ...]) -> Finding:
    place = f", first in {result.module} ({where_written(dict(model.named_modules())[result.module])})" * bool(
        result.module
    )
    message = f"{promise.broken}{place}: {result.words}, {promise.harm}"
    if promise.name in allow:
        return Label(layer=result.module).finding(promise.name, NOTE, f"{promise.broken}{place} (allowed)")
    return replace(Label(layer=result.module).finding(promise.name, "fail", message), waivers=(promise.name,))


def _tried(promise: Promise, subject: ModelUnderTest, batch: Batch, judge: Judge) -> _Outcome:
    """What a model refuses is no broken promise."""
    doing(promise.name)
    judge.table_step = subject.table_step * (promise.name == "cache")  # one token and a chunk have other tables
    used, reasons = list[float](), list[str]()
    try:
        if promise.measure:
            return _Outcome(promise.measure(subject, batch))
        for pair in promise.pairs(subject, batch) if promise.pairs else ():
            try:
                breach = judge.breach(pair)
            except Exception as error:
                reasons.append(_why(error) if isinstance(error, Untried) else f"when {pair.words}, {_why(error)}")
                continue
            if breach.used > 1:
                return _Outcome(Result(breach.used, _in_words(pair, breach), judge.culprit(pair, breach)), pair=pair)
            used.append(breach.used)
    except Exception as error:
        reasons.append(_why(error))
    return _Outcome(
        Result(max(used)) if used else None, "".join(f"{'in part: ' * bool(used)}{reason}" for reason in reasons[:1])
    )


def _why(error: Exception) -> str:
    return str(error) if isinstance(error, Untried) else f"it raised {one_line(error)[:120]}"


def _in_words(pair: CallPair, breach: OutputMismatch) -> str:
    places = [*_positions(pair, breach)]
    where = (
        f" at position {places[0]}"
        if len(places) == 1
        else f" at positions {places[0]} to {places[-1]}"
        if places
        else ""
    )
    return f"when {pair.words}, {breach.output}{where} moves by up to {breach.share:.2g} of its norm"


def _positions(pair: CallPair, breach: OutputMismatch) -> Iterator[int]:
    masks = list(pair.first.view.masks.values())
    if (
        len(masks) == 1
        and breach.positions[-1] < int(masks[0].sum())
        and (pair.first.view.whole_rows is None or breach.positions != [0])
    ):
        yield from masks[0].nonzero()[breach.positions, 1].unique().tolist()
