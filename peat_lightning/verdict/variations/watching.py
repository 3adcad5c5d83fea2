"""Watches the reference run, to learn what it does with each argument: what it compares it with, indexes or sums."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from peat_lightning.ops.call import Call
from peat_lightning.ops.dry_run import dry_run
from peat_lightning.ops.running import Pass
from peat_lightning.support.torch_names import DispatchMode, OpLog, arguments_of, as_written, name_of, tree_leaves

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
#: Their results hold the values of their first argument.
_CARRYING = {"_to_copy", "clone", "_unsafe_view", "index", "gather", "index_select", "repeat", "flip", "roll"}
#: Where each bends: at these numbers, and at its arguments of these names.
_BENDS: dict[str, tuple[float | str, ...]] = {
    **dict.fromkeys(COMPARISONS, ("other",)),
    **dict.fromkeys(("relu", "leaky_relu", "elu", "celu", "abs", "sign", "sgn", "_prelu_kernel"), (0,)),
    **dict.fromkeys(("hardsigmoid", "hardswish"), (-3, 3)),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), ("min", "max")),
    **dict.fromkeys(("softplus", "threshold"), ("threshold",)),
    "hardtanh": ("min_val", "max_val"),
}
_SOFTMAXES = ("_softmax", "_safe_softmax", "_log_softmax", "logsumexp")
_LOOKING_UP = ("embedding", "_embedding_bag", "_embedding_bag_forward_only")
_ALONG_AN_AXIS = ("gather", "index_select", "index_add", "scatter_add")
_OVERWRITING = ("scatter", "index_copy", "index_put")


@dataclass
class Use:
    #: Each constant that it meets, with the op.
    constants: list[tuple[str, float]] = field(default_factory=list)
    #: Whether a softmax runs along its last axis: `alone`, or `added` to other scores.
    softmax: str | None = None
    #: The length of the shortest axis that it indexes, and whether two equal indices would write to one place.
    indexed: int | None = None
    overwrites: bool = False


class _Watcher(DispatchMode):
    def __init__(self, call: Call) -> None:
        super().__init__()
        self.uses, self.has_softmax, self._call = {name: Use() for name in call.tensors}, False, call
        #: By a tensor's id: the argument whose values it holds, those that are terms in it, and the rows' maxima.
        self._holds = {id(tensor): name for name, tensor in call.tensors.items()}
        self._terms = {id(tensor): {name: "alone"} for name, tensor in call.tensors.items()}
        self._peaks: set[int] = set()
        self._alive: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        name, given = name_of(op).removesuffix("_"), arguments_of(op, args, kwargs or {})
        first, made = args[0] if args else None, [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        self._alive += made
        self._note_constants(name, given, first)
        self._note_indices(name, given, first)
        terms = self._terms_of(name, given, first, is_view=op.is_view)
        is_carried = (op.is_view or name in _CARRYING) and id(first) in self._holds
        for tensor in made:
            self._holds |= {id(tensor): self._holds[id(first)]} if is_carried else {}
            self._terms[id(tensor)] = terms
            self._peaks |= (
                {id(tensor)} if name in ("amax", "max") or (op.is_view and id(first) in self._peaks) else set()
            )
        return result

    def _use(self, tensor: Any) -> Use:
        return self.uses[self._holds[id(tensor)]] if id(tensor) in self._holds else Use()

    def _note_constants(self, name: str, given: dict[str, Any], first: Any) -> None:
        for bend in _BENDS.get(name, ()):
            constant = given.get(bend) if isinstance(bend, str) else bend
            if isinstance(constant, int | float) and not math.isnan(constant):
                self._use(first).constants.append(
                    (name, constant / given.get("beta", 1) if "beta" in given else constant)
                )
        if "ignore_index" in given:
            self._use(given["target"]).constants.append(("eq", given["ignore_index"]))

    def _note_indices(self, name: str, given: dict[str, Any], first: Any) -> None:
        if name in _LOOKING_UP:
            indices = [(given["indices"], len(first))]
        elif "ignore_index" in given:
            indices = [(given["target"], first.shape[min(1, first.dim() - 1)])]
        elif name in (*_ALONG_AN_AXIS, *_OVERWRITING, "index") and first.dim():
            along = [(given["index"], first.shape[given["dim"]])] if "index" in given else []
            indices = along or list(zip(given["indices"], first.shape, strict=False))
        else:
            return
        for index, length in indices:
            use = self._use(index)
            use.indexed = min(use.indexed or length, length)
            use.overwrites |= name in _OVERWRITING and not given.get("accumulate")

    def _terms_of(self, name: str, given: dict[str, Any], first: Any, *, is_view: bool) -> dict[str, str]:
        terms, other = self._terms.get(id(first), {}), given.get("other")
        is_last = isinstance(first, Tensor) and tree_leaves(given.get("dim")) in ([-1], [first.dim() - 1])
        if (name in _SOFTMAXES and is_last) or (name == "sub" and id(other) in self._peaks):
            self._note_softmax(terms, first.shape[-1:])
        elif "scaled_dot_product" in name:
            mask = given.get("attn_mask", given.get("attn_bias"))
            self._note_softmax(dict.fromkeys(self._terms.get(id(mask), ()), "added"), given["key"].shape[-2:-1])
        elif name == "add" and isinstance(other, Tensor):
            return dict.fromkeys(terms | self._terms.get(id(other), {}), "added")
        is_scaled = name in ("mul", "div") and isinstance(other, int | float) and other > 0
        return terms if is_view or is_scaled or name in ("_to_copy", "clone", "_unsafe_view", "masked_fill") else {}

    def _note_softmax(self, terms: dict[str, str], length: Any) -> None:
        self.has_softmax = True
        for name, how in terms.items():
            if self._call[name].shape[-1:] == length:
                self.uses[name].softmax = how


def watched(call: Call) -> tuple[dict[str, Use], bool]:
    """The use of each tensor, and whether the reference has a softmax at all."""
    copies = call.but(grad_outputs={}).map(Tensor.clone)
    with as_written(), _Watcher(copies) as watcher:
        Pass(copies)
    return watcher.uses, watcher.has_softmax


def filters_in(call: Call) -> set[torch.Size]:
    """The size of each filter that the reference convolves with."""
    with as_written(), OpLog() as log:
        dry_run(call, backward=False)
    return {given[1][2:] for op, given, _ in log.calls if name_of(op) == "convolution"}
