"""The one interface to budgets: the FP64 answer to a call, and each element's budget."""

from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor

from peat_lightning.budgets.allowance import Allowance, precision_name
from peat_lightning.budgets.budget import Budget, Tile, root_mean_square, swamped
from peat_lightning.budgets.tiles import blocks, tile_size
from peat_lightning.ops.call import Call, Results
from peat_lightning.support.precisions import PRECISIONS


def narrowest_dtype(call: Call, outputs: Iterable[Tensor] = ()) -> torch.dtype:
    """FP8 is a format of operands and results, and never one to compute in. Its call has the dtype of its outputs."""
    dtypes = [dtype.to_real() for dtype in (call.autocast, *call.dtypes) if dtype]
    if any(dtype.itemsize == 1 for dtype in dtypes):
        dtypes += [output.dtype for output in outputs if output.is_floating_point()]
    computed_in = (dtype if dtype.itemsize > 1 else torch.float32 for dtype in dtypes)
    return max(computed_in, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


class Expected:
    """Its results are the outputs, the gradients, and the arguments that the reference changes in place.

    A large call's `answers` and `budgets` may have to be put together first. All else works a tile at a time.
    """

    answers: Results
    budgets: dict[str, Budget]
    _out_of_range: list[str]
    #: What each result is meant to be: its dtype and shape, on the `meta` device.
    forms: Results
    updated: list[str]
    is_replayed = False
    #: Whether its tiles are computed anew for each pass, and so nothing is known of its answers before the first.
    is_streamed = False
    #: Whether a few elements that are over their limits get the benefit of more draws.
    draws_more = True
    #: Whether it multiplies matrices, which is where TF32 comes in.
    has_products: bool
    #: The line at which the reference takes floats out of torch, so that its budgets may be too narrow.
    untaped: str | None = None
    #: The integer results as they are, since FP64 cannot hold one above 2^53.
    integers: Results = {}
    #: The outputs that are Python numbers.
    numbers: Collection[str] = ()

    def __init__(self, call: Call, allowance: Allowance, outputs: Iterable[Tensor] = ()) -> None:
        self.call, self.allowance = call, allowance
        self.dtype = narrowest_dtype(call, outputs)
        #: The smallest step of a scaled format that `allow` admits, as a share of a tensor's largest magnitude.
        self.scaled_step = PRECISIONS[allowance.precision].scaled_step if allowance.precision else 0.0
        allowed = PRECISIONS[allowance.precision].unit if allowance.precision else 0.0
        self.unit = torch.finfo(self.dtype).eps / 2
        #: The unit roundoff of a format that `allow` admits for operands and partial sums, or 0.
        self.allowed_unit = allowed if allowed > self.unit else 0.0
        if not self.allowed_unit and precision_name(self.dtype) in allowance.allow:
            self.allowed_unit = self.unit

    @property
    def obstacle(self) -> str | None:
        """Why the call cannot be judged, if it cannot."""
        name = next(iter(self._out_of_range), None)
        return name and f"the reference's {name} overflows {str(self.forms[name].dtype)[6:]} or is not finite"

    @property
    def outputs(self) -> list[str]:
        others = {*self.updated, *(operand.gradient for operand in self.call.operands)}
        return [name for name in self.forms if name not in others]

    def tiles(self, names: Collection[str], *, surer: bool = False) -> Iterator[Tile]:
        """Only `surer` limits have the further draws."""
        for name in names:
            answer, budget = self.answers[name], self.surer_budget(name) if surer else self.budgets[name]
            for where in blocks(answer.shape, tile_size(answer.device)):
                yield Tile(name, where, answer[where], budget.within(where))

    def is_provisional(self, name: str) -> bool:
        """Whether its limits are only lower bounds so far. A result that is within them needs no more work."""
        raise NotImplementedError

    def firm_up(self, names: Collection[str]) -> None:
        """Raises those lower bounds, perhaps not all the way."""
        raise NotImplementedError

    def make_firm(self, names: Collection[str]) -> None:
        while any(map(self.is_provisional, names)):
            self.firm_up(names)

    def draw_further(self, names: Collection[str]) -> bool:
        """Whether there were more draws to make, which may have raised `surer_budget`."""
        return False

    def surer_budget(self, name: str) -> Budget:
        """Its limits are never lower than the first."""
        return self.budgets[name]

    def surest_budget(self, name: str) -> Budget:
        self.make_firm([name])
        while self.draw_further([name]):
            pass
        return self.surer_budget(name)

    def is_zero(self, name: str) -> bool:
        return not self.answers[name].any()

    def size(self, name: str) -> float:
        """The RMS of the answer's finite elements."""
        return root_mean_square(self.answers[name].nan_to_num(0.0, 0.0, 0.0))

    def live(self, name: str) -> Tensor:
        return (self.answers[name] != 0) & self.answers[name].isfinite()

    def lost(self, name: str) -> Tensor | None:
        """The elements whose budget is blown up, if there are any."""
        return swamped(self.answers[name], self.budgets[name], self.unit)
