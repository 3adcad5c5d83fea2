"""What one run shows with no reference. Only what cannot be meant fails, and the rest are notes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

from peat_lightning.checks.training.data.records import Fetch, Seen
from peat_lightning.checks.training.judging.points import LikelyCause, Point
from peat_lightning.checks.training.trace import Setup
from peat_lightning.support.messages import listing
from peat_lightning.verdict.findings import NOTE

SAME_SAMPLES, SAME_NOISE, SAME_ORDER = WAIVERS = "same_samples", "same_noise", "same_order"
#: Fewer samples than this may agree by chance.
_LEAST = 8


class Alone(NamedTuple):
    #: By rank.
    steps: Sequence[Sequence[Seen]]
    fetches: Sequence[Sequence[Fetch]]
    setup: Setup
    #: The parameters that require a gradient and never moved: those that no optimizer holds, and the others.
    unheld: Sequence[str]
    still: Sequence[str]
    is_shuffling_on: bool = True
    #: Whether a reference of the user's has one rank's batch as its whole batch.
    shares_on_purpose: bool = False


def what_one_run_shows(run: Alone, allow: Sequence[str]) -> Iterator[Point]:
    for rule in (_ranks_alike, _workers_alike, _noise_alike, _epochs_alike, _unlabelled, _idle):
        if cause := next(rule(run), None):
            if cause.kind in allow and cause.severity != NOTE:
                cause = LikelyCause(cause.kind, f"{cause.message} (allowed)", severity=NOTE)
            is_a_note = cause.severity == NOTE
            yield from cause._replace(waivers=(cause.kind,) * (not is_a_note)).points()


def of_training(fetches: Sequence[Fetch], steps: Sequence[Seen]) -> list[Fetch]:
    used = {seen.dataset for seen in steps}
    return [fetch for fetch in fetches if fetch.dataset in used]


def _ranks_alike(run: Alone) -> Iterator[LikelyCause]:
    """Ranks that split a layer, or that hold other layers, do share a batch."""
    steps = list(zip(*run.steps, strict=False))
    if len(run.steps) < 2 or not steps or run.setup.splits_the_model:
        return
    inputs = [{tuple(seen.inputs) for seen in ranks} for ranks in steps]
    has_same_inputs = all(len(digests) == 1 for digests in inputs) and len(set().union(*inputs)) > 1
    # Each rank may augment in its own way. Then the indices and the labels still agree.
    has_same_batches = all(
        len({tuple(seen.indices) for seen in ranks}) == 1 and set.intersection(*({*seen.parts} for seen in ranks))
        for ranks in steps
    )
    if has_same_inputs or (
        has_same_batches and sum(len(ranks[0].indices) for ranks in steps) >= _LEAST and _differ_in_noise(steps)
    ):
        is_a_stream = any(ranks[0].dataset and not ranks[0].indices for ranks in steps)
        remedy = "give each rank its own share of the stream" if is_a_stream else "use a DistributedSampler"
        message = f"every rank saw the same samples, so {len(run.steps)} ranks do the work of one"
        yield LikelyCause(SAME_SAMPLES, message, remedy, NOTE if run.shares_on_purpose else "fail")


def _differ_in_noise(steps: Sequence[Sequence[Seen]]) -> bool:
    """Ranks that load the very same batch, and give the model other inputs, may be splitting each sequence."""
    return all(len({tuple(seen.parts) for seen in ranks}) > 1 for ranks in steps)


def _by_worker(fetches: Sequence[Fetch]) -> Iterator[tuple[list[Fetch], list[Fetch]]]:
    """Each pair of workers in one epoch."""
    epochs: dict[object, dict[int, list[Fetch]]] = defaultdict(lambda: defaultdict(list))
    for fetch in fetches:
        if fetch.worker is not None:
            epochs[fetch.dataset, fetch.epoch][fetch.worker].append(fetch)
    for workers in epochs.values():
        yield from combinations(workers.values(), 2)


def _workers_alike(run: Alone) -> Iterator[LikelyCause]:
    remedy = "give each worker its own share in __iter__, by torch.utils.data.get_worker_info()"
    for pair in (pair for fetches in run.fetches for pair in _by_worker(fetches) if not pair[0][0].indices):
        first, second = ([row for fetch in fetches for row in fetch.rows] for fetches in pair)
        count = min(len(first), len(second))
        if len({*first[:count]}) > max(count / 2, 1) and first[:count] == second[:count]:
            yield LikelyCause(
                SAME_SAMPLES,
                "the loader's workers each give the same rows, so each sample comes once for each worker",
                remedy,
            )
        elif len({*first}) == len(first) >= _LEAST and 2 * len({*first} & {*second}) > count:
            yield LikelyCause(SAME_SAMPLES, "the loader's workers give the same rows, in other orders", severity=NOTE)


def _shared_draws(first: Sequence[Fetch], second: Sequence[Fetch]) -> list[str]:
    """A stream may well shuffle alike everywhere, and then take its share."""
    pairs = ((one, other) for one, other in zip(first, second, strict=False) if one.indices != other.indices)
    return sorted({name for one, other in pairs for name, _ in one.draws.items() & other.draws.items()})


def _noise_alike(run: Alone) -> Iterator[LikelyCause]:
    for pair in (pair for fetches in run.fetches for pair in _by_worker(fetches)):
        if names := _shared_draws(*pair):
            message = f"the loader's workers draw the same numbers from {generator_in_words(names[0])}"
            yield LikelyCause(
                SAME_NOISE, message, "seed it in worker_init_fn, from torch.utils.data.get_worker_info().seed"
            )
    firsts = [[fetch for fetch in fetches if not fetch.worker] for fetches in run.fetches]
    if len(firsts) > 1 and (names := _shared_draws(*firsts[:2])):
        message = f"the ranks augment with the same numbers from {generator_in_words(names[0])}"
        yield LikelyCause(SAME_NOISE, message, severity=NOTE)
    starts = list({(fetch.dataset, fetch.epoch): fetch for fetch in reversed(firsts[0])}.values()) if firsts else []
    if run.is_shuffling_on and (names := _shared_draws(starts, starts[1:])):
        yield LikelyCause(
            SAME_NOISE,
            f"each epoch augments with the same numbers from {generator_in_words(names[0])}",
            severity=NOTE,
        )


def generator_in_words(name: str) -> str:
    return f"{name} global generator" if name.endswith("'s") else repr(name)


def _epochs_alike(run: Alone) -> Iterator[LikelyCause]:
    steps = run.steps[0] if run.steps else ()
    starts = [index for index, seen in enumerate(steps) if seen.begins_epoch and seen.shuffles]
    for first, second in pairwise(starts):
        orders = [
            [index for seen in steps[start:][: second - first] for index in seen.indices] for start in (first, second)
        ]
        count, seed = min(map(len, orders)), steps[first].order_seed
        is_the_same_data = steps[first].dataset == steps[second].dataset or {*steps[first].parts} & {
            *steps[second].parts
        }
        if not is_the_same_data or second - first < 2:
            continue
        message = "each epoch has the same order, though its sampler shuffles"
        if seed is not None and seed == steps[second].order_seed and orders[0][:count] == orders[1][:count]:
            yield LikelyCause(SAME_ORDER, message, "call sampler.set_epoch(epoch) before each epoch")
        elif seed is None and run.is_shuffling_on and count >= _LEAST and orders[0][:count] == orders[1][:count]:
            yield LikelyCause(SAME_ORDER, message, "seed its generator once, or add the epoch to the seed")


def _unlabelled(run: Alone) -> Iterator[LikelyCause]:
    fetches = [fetch for by_worker in run.fetches for fetch in by_worker]
    if count := sum(fetch.unlabelled for fetch in fetches):
        total = sum(len(fetch.rows) for fetch in fetches)
        yield LikelyCause(
            "no_label",
            f"{count} of the first {total} rows have no label but -100, so they teach nothing",
            severity=NOTE,
        )


def _idle(run: Alone) -> Iterator[LikelyCause]:
    parts = [f"no optimizer holds {listing(run.unheld, most=3)}"] * bool(run.unheld)
    parts += [f"{listing(run.still, most=3)} never moved"] * bool(run.still)
    if parts:
        yield LikelyCause("not_trained", f"{', and '.join(parts)}, though requires_grad is on", severity=NOTE)
