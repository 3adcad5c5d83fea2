"""`Swap`: train through the user's own kernel."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from peat_lightning.faults.fault import check_scope
from peat_lightning.faults.window import Window
from peat_lightning.support.messages import PeatError


@dataclass(frozen=True, repr=False)
class Swap:
    """Replaces an op's kernel in some layers, for `PEATCallback`, which judges it at each observed step.

    Args:
        kernel: A drop-in for the op's function in `torch.nn.functional`.
        op: The op that it computes.
        layers: Globs over module names. The default is every layer of that op.
        window: When it is used. The default is the whole run.
        shadow: Only judge it, and leave training untouched.
        allow: What its verdict accepts, as for `check_kernel`.
        ranks: The processes that use it. The default is all.
    """

    kernel: Callable[..., Tensor]
    _: KW_ONLY
    op: str
    layers: str | Sequence[str] | None = None
    window: Window | None = None
    shadow: bool = False
    allow: str | Sequence[str] = ()
    ranks: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        if not callable(self.kernel):
            raise PeatError(f"kernel={self.kernel!r} is not a function")
        if not isinstance(self.op, str) or self.op == "all":
            raise PeatError(f"op={self.op!r} is not valid; name the one op that the kernel computes, such as 'linear'")
        check_scope(self.layers, self.op, self.window, self.ranks)

    def __repr__(self) -> str:
        settings = [
            f"{key}={value!r}"
            for key, value in vars(self).items()
            if key != "kernel" and value not in (None, (), False)
        ]
        return f"Swap({getattr(self.kernel, '__name__', type(self.kernel).__name__)}, {', '.join(settings)})"
