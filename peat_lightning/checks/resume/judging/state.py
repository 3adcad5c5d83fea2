"""What a resumed run starts from, against what the run had when it wrote the checkpoint. It is exact on any device."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from peat_lightning.checks.resume.judging.losses import Kind, Lost
from peat_lightning.checks.resume.trace import ResumeStep, Update
from peat_lightning.checks.training.judging.points import shown
from peat_lightning.support.messages import listing

#: A rate that is worked out anew, by another formula, may differ by so much.
_CLOSE = 1e-9


def resumed_at(history: Sequence[ResumeStep], first: ResumeStep) -> int:
    """The step whose weights it has. Where several have, or none, the checkpoints decide."""
    saves = [index for index, step in enumerate(history) if step.is_saved]
    moving = [name for name in history[0].weights if len({step.weights.get(name) for step in history}) > 1]
    scores = [sum(first.weights.get(name) == step.weights.get(name) for name in moving) for step in history]
    best = [index for index, score in enumerate(scores) if score == max(scores)]
    if max(scores) and best != [0] and any(first.weights.get(name) != history[0].weights[name] for name in moving):
        return max(best, key=lambda index: (history[index].is_saved, index))
    is_new = _are_alike(first, history[0]) and (first.seen.rows == history[0].seen.rows or not max(scores))
    return 0 if is_new or not saves else saves[-1]


def _are_alike(ours: ResumeStep, theirs: ResumeStep) -> bool:
    return all(
        name not in theirs.updates
        or ({*update.state} == {*theirs.updates[name].state} and update.settings == theirs.updates[name].settings)
        for name, update in ours.updates.items()
    ) and not any(
        update.state.keys() - {"values"} and update != theirs.updates.get(name) for name, update in ours.updates.items()
    )


def some(names: Sequence[str], total: int | None = None) -> str:
    return f"all {total}" if len(names) == total and total > 1 else listing(names, most=3)


def _first_seen(steps: Iterable[ResumeStep], part: str) -> dict[str, Any]:
    """A second model or optimizer may not act in the first step."""
    return {name: value for step in reversed(list(steps)) for name, value in getattr(step, part).items()}


def state_lost(
    ours: Sequence[ResumeStep], theirs: Sequence[ResumeStep], at: int, averages: Sequence[str]
) -> Iterator[Lost]:
    known, inside = set[str](), set[str]()
    for step, (resumed, wanted) in enumerate(zip(ours, theirs, strict=False), start=at):
        new, known = (
            resumed.weights.keys() - known,
            known | resumed.weights.keys(),
        )  # a second model may be called only later
        followers = [name for name in averages if name in wanted.mirrors and wanted.mirrors[name].follows in new]
        for name in (name for name in followers if not _has_average(resumed, wanted, name)):
            inside |= {*wanted.mirrors[name].parameters}
            yield Lost(Kind.AVERAGE, f"{name!r} does not have the values that it had at the checkpoint", step, name)
        # One that is first called after it has been updated tells nothing.
        fresh = new - inside - {name for earlier in ours[: step - at] for name in earlier.updates}
        if names := [
            n for n, digest in resumed.weights.items() if n in fresh and wanted.weights.get(n, digest) != digest
        ]:
            yield Lost(Kind.WEIGHTS, f"{some(names, len(resumed.weights))} came back with other values", step, names[0])
    first, wanted = ours[0], theirs[0]
    if first.scale and wanted.scale and first.scale != wanted.scale:
        what, index = (
            ("it", 0) if first.scale[0] != wanted.scale[0] else ("the count of steps towards its next rise", 1)
        )
        yield Lost(Kind.SCALE, f"{what} is {first.scale[index]:g}, and should be {wanted.scale[index]:g}", at)
    yield from _optimizer_lost(_first_seen(ours, "updates"), _first_seen(theirs, "updates"), at)


def buffers_lost(ours: ResumeStep, ranks: Sequence[ResumeStep], at: int) -> Iterator[Lost]:
    """A checkpoint holds any one rank's. A table of another size is a cache that has not grown yet."""
    wanted = {name: [step.buffers.get(name, digest) for step in ranks] for name, digest in ours.buffers.items()}
    if names := [
        name for name, digest in ours.buffers.items() if digest not in wanted[name] and digest[0] == wanted[name][0][0]
    ]:
        yield Lost(Kind.BUFFERS, f"{listing(names, most=3)} came back with other values", at, names[0])


def _has_average(ours: ResumeStep, theirs: ResumeStep, name: str) -> bool:
    """The checkpoint that was read may lie about, with the right values that nothing uses."""
    found = [ours.mirrors[name]] if name in ours.mirrors else ours.mirrors.values()
    return any(mirror.digest == theirs.mirrors[name].digest for mirror in found)


def _optimizer_lost(ours: dict[str, Update], theirs: dict[str, Update], at: int) -> Iterator[Lost]:
    pairs = {
        name: (update.state, theirs[name].state)
        for name, update in ours.items()
        if name in theirs and theirs[name].state
    }
    for name, (state, other) in pairs.items():
        for key in (
            key for key in state if key in other and state[key][0] != other[key][0] and state[key][0] and other[key][0]
        ):
            yield Lost(
                Kind.DTYPE, f"{key!r} of {name!r} came back in {state[key][0]}, and was in {other[key][0]}", at, name
            )
            return
    keys = {name: [key for key in other if state.get(key) != other[key]] for name, (state, other) in pairs.items()}
    if names := [name for name in pairs if keys[name]]:
        is_empty = all(not pairs[name][0] for name in names)
        what = "it is empty" if is_empty else f"{listing(keys[names[0]])} came back with other values"
        yield Lost(
            Kind.OPTIMIZER,
            f"{what} for {some(names, len(pairs))}{' parameters' * (len(names) == len(pairs) > 1)}",
            at,
            names[0],
        )


def modes_lost(ours: ResumeStep, theirs: ResumeStep, step: int) -> Iterator[Lost]:
    if names := sorted((ours.frozen ^ theirs.frozen) & ours.weights.keys() & theirs.weights.keys()):
        what = "frozen, and should train" if names[0] in ours.frozen else "trains, and should be frozen"
        yield Lost(Kind.MODES, f"{names[0]!r} {'is ' * (names[0] in ours.frozen)}{what}", step, names[0])
    elif ours.weights.keys() == theirs.weights.keys() and (names := sorted(ours.in_eval_mode ^ theirs.in_eval_mode)):
        modes = ("eval", "training") if names[0] in ours.in_eval_mode else ("training", "eval")
        yield Lost(
            Kind.MODES,
            f"{repr(names[0]) if names[0] else 'the model'} is in {modes[0]} mode, and should be in {modes[1]} mode",
            step,
        )


def _are_close(ours: Any, theirs: Any) -> bool:
    pairs = zip(ours, theirs, strict=False) if isinstance(ours, list) and isinstance(theirs, list) else [(ours, theirs)]
    return all(
        one == other
        or (isinstance(one, float) and isinstance(other, float) and math.isclose(one, other, rel_tol=_CLOSE))
        for one, other in pairs
    )


def rates_lost(ours: Sequence[ResumeStep], theirs: Sequence[ResumeStep], at: int) -> Iterator[Lost]:
    for step, (resumed, other) in enumerate(zip(ours, theirs, strict=False), start=at):
        for name in (name for name in resumed.updates if name in other.updates):
            rate, wanted = resumed.updates[name].settings.get("lr"), other.updates[name].settings.get("lr")
            if not _are_close(rate, wanted):
                yield Lost(
                    Kind.SCHEDULE,
                    f"the learning rate is {rate:.6g} at step {step}, and should be {wanted:.6g}",
                    step,
                    name,
                )
                return
    for name in ours[0].schedules.keys() & theirs[0].schedules.keys():
        if not _are_close(ours[0].schedules[name], theirs[0].schedules[name]):
            yield Lost(
                Kind.SCHEDULE, f"the {name.split()[0]} is not where it was, so later rates will differ", at + len(ours)
            )
            return


def settings_lost(ours: Sequence[ResumeStep], theirs: Sequence[ResumeStep], at: int) -> Iterator[Lost]:
    for step, (resumed, other) in enumerate(zip(ours, theirs, strict=False), start=at):
        for name in (name for name in resumed.updates if name in other.updates):
            settings, wanted = resumed.updates[name].settings, other.updates[name].settings
            for key in (
                key for key in settings if key != "lr" and key in wanted and not _are_close(settings[key], wanted[key])
            ):
                yield Lost(
                    Kind.SETTINGS,
                    f"{key} is {shown(settings[key])} at step {step}, and should be {shown(wanted[key])}",
                    step,
                    name,
                )
                return
