"""The traces of a run's ranks, as the one trace that a single process would have left."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from msgspec.structs import replace
from safetensors.torch import load, save

from peat_lightning.checks.training.sketching.modules import added
from peat_lightning.checks.training.trace import HEAD, STAGES, ModuleRecord, Step, Trace


def holding_the_ends(ranks: Sequence[Trace], names: Sequence[str]) -> tuple[list[Trace], list[Trace]]:
    """The ranks that get the samples, and those that compute the loss. In a pipeline those are different ones."""
    first, last = ([trace for trace in ranks if trace.shapes.keys() & {*end}] for end in (names[:1], names[-1:]))
    return first or [*ranks], last or [*ranks]


def joined(ranks: Sequence[Trace], *, with_samples: bool = False) -> Trace:
    """Where ranks hold the same tensor, the first one's record counts."""
    if len(ranks) == 1:
        return ranks[0]
    tables = {key: _union([getattr(own, key) for own in ranks]) for key in ("shapes", "buffers", "ties", "starts")}
    sets = {key: set().union(*(getattr(own, key) for own in ranks)) for key in ("frozen", "optimized")}
    steps = {
        key: [_step(own, with_samples) for own in zip(*(getattr(trace, key) for trace in ranks), strict=False)]
        for key in ("steps", "later")
    }
    return replace(ranks[0], modules=_modules(ranks), **tables, **sets, **steps)


def _union(tables: Sequence[dict]) -> dict:
    union: dict = {}
    for table in tables:
        union |= {name: value for name, value in table.items() if name not in union}
    return union


def _step(steps: Sequence[Step], with_samples: bool) -> Step:
    step = replace(
        steps[0],
        stages={stage: _union([own.stages[stage] for own in steps]) for stage in STAGES},
        settings=_union([own.settings for own in steps]),
        with_gradient=set().union(*(own.with_gradient for own in steps)),
        unforced=set().union(*(own.unforced for own in steps)),
    )
    if with_samples and step.sketches:
        # Ranks that split a layer share their samples, and the stages of a pipeline hand theirs on.
        shares = [*{own.sketches: own for own in steps if own.settings.keys() == steps[0].settings.keys()}.values()]
        last = {own.sketches for own in steps if own.settings.keys() == steps[-1].settings.keys()}
        parts = defaultdict(list)
        for place, values in (item for own in shares for item in load(own.sketches).items() if item[0] != HEAD):
            parts[place].append(values)
        parts[HEAD] = [own[HEAD] for own in map(load, sorted(last)) if HEAD in own]
        step.sketches = save({place: torch.cat(own) for place, own in parts.items() if own})
        step.rows, step.backwards = sum(own.rows for own in shares), sum(own.backwards for own in shares)
    return step


def _modules(ranks: Sequence[Trace]) -> dict[str, ModuleRecord]:
    records: dict[str, ModuleRecord] = {}
    for name, own in (item for trace in ranks for item in trace.modules.items()):
        known = records.setdefault(name, replace(own, rows=0, input=[], output=[]))
        known.rows += own.rows
        known.input, known.output = added(known.input, own.input), added(known.output, own.output)
    return records
