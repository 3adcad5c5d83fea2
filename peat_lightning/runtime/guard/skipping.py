"""Takes back a step that is skipped, so that its NaN does not live on in the model's state."""

import math
from typing import Any

from torch import Tensor

from peat_lightning.ops.trees import map_leaves, named_leaves
from peat_lightning.runtime.guard.attempt import StepAttempt
from peat_lightning.step.snapshot import ABSENT, changes_between
from peat_lightning.support.tensors import is_plain, is_real


def take_back(attempt: StepAttempt, *, only_spoilt: bool) -> bool:
    """Returns whether any tensor was spoilt. Counters and logs go on, since the hooks after the step expect that."""
    spoilt = [now for now, before in attempt.copies.pairs if _is_spoilt(now) and not _is_spoilt(before)]
    attempt.copies.put_back(lambda now, _: not only_spoilt or any(now is tensor for tensor in spoilt))
    attempt.statistics.reset_newborn()
    if attempt.batches:
        attempt.patterns.returned.take_back(attempt.batches[0])
    return _mend_attributes(attempt) or any(tensor.dim() for tensor in spoilt)


def _mend_attributes(attempt: StepAttempt) -> bool:
    outside = [batch.changes for batch in attempt.batches] + [attempt.changes_since_last_call()] * bool(attempt.batches)
    given = {id(value) for changes in outside for entries in changes.values() for value in entries.values()}
    mended: list[Any] = []
    for key, entries in changes_between(attempt.start, attempt.reach.read()).items():
        for name, value in entries.items():
            if value is not ABSENT and id(value) not in given:
                count, sound = len(mended), _mended(value, attempt.start.get(key, {}).get(name), mended)
                attempt.reach.write({key: {name: sound}} if len(mended) > count else {})
    return any(isinstance(leaf, Tensor) and leaf.dim() for leaf in mended)


def _mended(tree: Any, before: Any, mended: list[Any]) -> Any:
    """A state that began in this step has nothing to go back to, and starts from zeros. A new mask keeps its -inf."""
    earlier = named_leaves(before, "")

    def leaf(name: str, value: Any) -> Any:
        if not _is_spoilt(value) or _is_spoilt(old := earlier.get(name)):
            return value
        if type(old) is type(value) and getattr(old, "shape", None) == getattr(value, "shape", None):
            mended.append(value)
            return old
        if type(value) is Tensor and value.dim() and value.isnan().any():
            mended.append(value)
            return value.detach().nan_to_num(0.0, 0.0, 0.0)
        return value

    return map_leaves(leaf, tree, "")


def _is_spoilt(value: Any) -> bool:
    if isinstance(value, float):
        return not math.isfinite(value)
    return is_plain(value) and is_real(value) and not value.isfinite().all()
