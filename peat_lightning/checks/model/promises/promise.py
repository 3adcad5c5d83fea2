"""What a promise of a model is made of."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from peat_lightning.checks.model.promises.pairs import CallPair
from peat_lightning.checks.model.promises.subject import Batch, ModelUnderTest
from peat_lightning.checks.model.promises.training import Result


class Promise(NamedTuple):
    #: Also the kind of its finding, and its waiver.
    name: str
    #: The first and the last words of its finding.
    broken: str
    harm: str
    #: Yields pairs of calls whose outputs must agree.
    pairs: Callable[[ModelUnderTest, Batch], Iterator[CallPair]] | None = None
    #: For a promise that is about more than outputs, in the place of `pairs`.
    measure: Callable[[ModelUnderTest, Batch], Result] | None = None
    #: Its place in a verdict.
    order: int = 100
