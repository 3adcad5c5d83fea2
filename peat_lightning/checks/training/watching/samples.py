"""Small sketches of what entered the model in a step, and of its last layer's rows, to find and name a difference."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from peat_lightning.checks.training.trace import Plan, Step, save_tensor
from peat_lightning.step.distributed import is_sharded
from peat_lightning.support.randomness import own_generator
from peat_lightning.support.tensors import is_real
from peat_lightning.support.torch_names import tree_leaves, without_autocast

#: The inputs of the whole model, and of its first layer, which are the same under any wrapper.
PLACES = ("model", "layer")
#: For each row of the last layer that has a gradient: its micro-batch, that gradient's norm, and a sketch of the row.
HEAD = "head"
_WIDEST, _SKETCHED, _MOST_ROWS = 4096, 8, 2**18


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not (is_sharded(value) or value.is_nested)


def _sketch(tensor: Tensor, columns: int) -> Tensor:
    rows = tensor.detach().reshape(-1, tensor.shape[-1])[:_MOST_ROWS, :_WIDEST].float()
    mixing = torch.randn(_WIDEST, columns, generator=own_generator(), dtype=torch.float32, device="cpu")
    with without_autocast():
        return (rows @ mixing[: rows.shape[1]].to(rows.device)).cpu()


class Samples:
    def __init__(self) -> None:
        self._parts: dict[str, list[Tensor]] = defaultdict(list)
        self._last_output: Tensor | None = None
        self._awaits_layer = False

    def enter(self, step: Step, args: Any, kwargs: dict[str, Any]) -> None:
        self._awaits_layer = True
        if (first := self._note("model", (kwargs.get("input_ids"), args, kwargs))) is not None:
            step.rows += len(first)
        positions: Any = kwargs.get("position_ids")
        if _is_plain(positions) and positions.dim() == 2:
            restarts = (positions[:, :-2] > 1) & (positions[:, 1:-1] == 0) & (positions[:, 2:] == 1)
            step.is_packed |= bool(restarts.any())
            step.has_mask |= kwargs.get("attention_mask") is not None

    def enter_layer(self, args: Any) -> None:
        if self._awaits_layer:
            self._awaits_layer = False
            self._note("layer", args)

    def leave_layer(self, step: Step, output: Any) -> None:
        if _is_plain(output) and output.requires_grad and output.dim() and output.numel() and is_real(output):
            self._last_output = output
            # A weight's gradient sums over all but its channels, which are the second axis or the last.
            step.terms = max(
                step.terms, output.numel() // min(*output.shape[1:2], output.shape[-1], 2**31), output.shape[-1]
            )

    def before_backward(self, micro_batch: int) -> None:
        if (output := self._last_output) is None:
            return
        sketch, parts, self._last_output = _sketch(output, _SKETCHED), self._parts[HEAD], None

        def note(gradient: Tensor | None) -> None:
            if gradient is not None:
                norms = (
                    gradient.detach().reshape(-1, gradient.shape[-1])[:_MOST_ROWS].norm(dim=1).float().cpu()[:, None]
                )
                parts.append(torch.cat([torch.full_like(norms, micro_batch), norms, sketch], 1)[norms[:, 0] > 0])

        output.register_hook(note)

    def save(self, plan: Plan, rank: int, step: int) -> None:
        for place, parts in self._parts.items():
            if alike := [part for part in parts if part.dtype == parts[0].dtype]:
                save_tensor(torch.cat(alike), plan.path(rank, step, place))
        self._parts = defaultdict(list)

    def _note(self, place: str, inputs: Any) -> Tensor | None:
        """Tokens are kept as they are, and other rows as one number each. What has a history is no sample."""
        first = next((own for own in tree_leaves(inputs) if _is_plain(own) and own.dim() and own.numel()), None)
        if first is None or first.grad_fn is not None or first.is_complex():
            return None
        if first.dtype in (torch.int32, torch.int64):
            self._parts[place].append(first.flatten().long().cpu())
        else:
            self._parts[place].append((sketch := _sketch(first, 1))[sketch != 0])  # rows of zeros are padding
        return first
