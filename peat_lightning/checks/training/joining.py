"""The traces of a run's ranks, as the one trace that a single process would have left."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from msgspec.structs import replace
from safetensors.torch import load, save

from peat_lightning.checks.training.sketching.modules import added
from peat_lightning.checks.training.trace import HEAD, STAGES, ModuleRecord, Trace, TrainingStep


def holding_the_ends(ranks: Sequence[Trace], names: Sequence[str]) -> tuple[list[Trace], list[Trace]]:
    """The ranks that get the samples, and those that compute the loss. In a pipeline those are different ones."""
    first, last = ([trace for trace in ranks if trace.shapes.keys() & {*end}] for end in (names[:1], names[-1:]))
    return first or [*ranks], last or [*ranks]


def joined(ranks: Sequence[Trace], *, with_samples: bool = False) -> Trace:
    """Where ranks hold the same tensor, the first one's record counts."""
    if len(ranks) == 1:
        return ranks[0]
    tables = {key: _union([getattr(rank, key) for rank in ranks]) for key in ("shapes", "buffers", "ties", "starts")}
    sets = {key: set().union(*(getattr(rank, key) for rank in ranks)) for key in ("frozen", "optimized")}
    steps = {
        key: [_step(by_rank, with_samples) for by_rank in zip(*(getattr(trace, key) for trace in ranks), strict=False)]
        for key in ("steps", "later")
    }
    return replace(ranks[0], modules=_modules(ranks), **tables, **sets, **steps)


def _union(tables: Sequence[dict]) -> dict:
    union: dict = {}
    for table in tables:
        union |= {name: value for name, value in table.items() if name not in union}
    return union


def _step(steps: Sequence[TrainingStep], with_samples: bool) -> TrainingStep:
    step = replace(
        steps[0],
        stages={stage: _union([step.stages[stage] for step in steps]) for stage in STAGES},
        settings=_union([step.settings for step in steps]),
        with_gradient=set().union(*(step.with_gradient for step in steps)),
        unforced=set().union(*(step.unforced for step in steps)),
    )
    if with_samples and step.sketches:
        # Ranks that split a layer share their samples, and the stages of a pipeline hand theirs on.
        shares = [*{step.sketches: step for step in steps if step.settings.keys() == steps[0].settings.keys()}.values()]
        last = {step.sketches for step in steps if step.settings.keys() == steps[-1].settings.keys()}
        parts = defaultdict(list)
        for place, values in (item for share in shares for item in load(share.sketches).items() if item[0] != HEAD):
            parts[place].append(values)
        parts[HEAD] = [sketches[HEAD] for sketches in map(load, sorted(last)) if HEAD in sketches]
        step.sketches = save({place: torch.cat(tensors) for place, tensors in parts.items() if tensors})
        step.rows, step.backwards = sum(share.rows for share in shares), sum(share.backwards for share in shares)
    return step


def _modules(ranks: Sequence[Trace]) -> dict[str, ModuleRecord]:
    records: dict[str, ModuleRecord] = {}
    for name, record in (item for trace in ranks for item in trace.modules.items()):
        known = records.setdefault(name, replace(record, rows=0, input=[], output=[]))
        known.rows += record.rows
        known.input, known.output = added(known.input, record.input), added(known.output, record.output)
    return records
