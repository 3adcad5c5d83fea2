"""Small sketches of what entered the model in a step, and of its last layer's rows, to find and name a difference."""

from collections import defaultdict, deque
from functools import partial
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from peat_lightning.checks.training.trace import HEAD, PLACES, TrainingStep
from peat_lightning.step.distributed import is_sharded
from peat_lightning.support.randomness import private_generator
from peat_lightning.support.tensors import is_real
from peat_lightning.support.torch_names import tree_leaves, without_autocast

_WIDEST, _SKETCHED, _MOST_ROWS = 4096, 8, 2**18


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not (is_sharded(value) or value.is_nested)


def _sketch(tensor: Tensor, columns: int) -> Tensor:
    rows = tensor.detach().reshape(-1, tensor.shape[-1])[:_MOST_ROWS, :_WIDEST].float()
    mixing = torch.randn(_WIDEST, columns, generator=private_generator(), dtype=torch.float32, device="cpu")
    with without_autocast():
        return (rows @ mixing[: rows.shape[1]].to(rows.device)).cpu()


def first_document(kwargs: dict[str, Any]) -> tuple[int, int] | None:
    """A row whose positions begin anew, and the length of its first document."""
    positions: Any = kwargs.get("position_ids")
    if not _is_plain(positions) or positions.dim() != 2:
        return None
    restarts = ((positions[:, :-2] > 1) & (positions[:, 1:-1] == 0) & (positions[:, 2:] == 1)).nonzero()
    return next(((row, place + 1) for row, place in restarts.tolist()), None)


def with_another_first_sample(output: Any) -> Any:
    """Whether the other samples' gradients move with it tells whether the loss compares them."""
    if not (_is_plain(output) and is_real(output) and output.dim() > 1 and len(output) > 1):
        return output
    changed = output.clone()
    changed[0] = output[0] * 1.5
    return changed


def _thinned(samples: Tensor) -> Tensor:
    rows = samples.detach().flatten(1)
    return rows[:256, :: rows.shape[1] // _WIDEST + 1].to("cpu", torch.float32, copy=True)


def _is_a_blend(seen: Tensor, given: Tensor) -> bool:
    """Mixup and CutMix move a sample towards another one, by one share wherever they change it."""
    if seen.shape != given.shape:
        return False
    for row, changed in zip(range(4), seen != given, strict=False):
        moved, ways = (seen[row] - given[row])[changed], (given - given[row])[:, changed]
        if len(moved) > 2 and (torch.cosine_similarity(ways, moved[None]) > 0.9999).any():
            return True
    return False


class InputSketches:
    def __init__(self) -> None:
        self._parts: dict[str, list[Tensor]] = defaultdict(list)
        #: The very last layer may feed no loss, as a pooler that nobody uses does not.
        self._last_outputs: deque[Tensor] = deque(maxlen=3)
        #: What the last batches of a `DataLoader` held. A Trainer may fetch one or a whole window ahead.
        self._given: deque[Tensor] = deque(maxlen=16)
        #: The first document of the first step, where only its collator knows of it.
        self.known_document: tuple[int, int] | None = None
        self._awaits_layer, self._is_first = False, True

    def note_given(self, batch: Any) -> None:
        self._given += [
            _thinned(leaf) for leaf in tree_leaves(batch) if _is_plain(leaf) and is_real(leaf) and leaf.dim() > 1
        ][:1]

    def enter(self, step: TrainingStep, args: Any, kwargs: dict[str, Any]) -> None:
        self._awaits_layer = True
        if (first := self._note(PLACES[0], (kwargs.get("input_ids"), args, kwargs))) is not None:
            step.rows += len(first)
            step.is_mixed |= (
                is_real(first) and first.dim() > 1 and any(_is_a_blend(_thinned(first), given) for given in self._given)
            )
            step.has_tokens |= not first.is_floating_point() and first.dim() == 2
        if first_document(kwargs) or self.known_document:
            step.is_packed, step.has_mask = True, step.has_mask or kwargs.get("attention_mask") is not None

    def enter_layer(self, args: Any) -> None:
        if self._awaits_layer:
            self._awaits_layer = False
            self._note(PLACES[1], args)
            self._is_first = self._is_first and self._note(PLACES[2], args) is None

    def leave_layer(self, step: TrainingStep, output: Any) -> None:
        if _is_plain(output) and output.requires_grad and output.dim() and output.numel() and is_real(output):
            self._last_outputs.append(output)
            # A weight's gradient sums over all but its channels, which are the second axis or the last.
            step.terms = max(
                step.terms, output.numel() // min(*output.shape[1:2], output.shape[-1], 2**31), output.shape[-1]
            )

    def before_backward(self, micro_batch: int) -> None:
        outputs, parts, noted = list(self._last_outputs), self._parts[HEAD], list[None]()
        self._last_outputs.clear()
        self._is_first = True

        def note(sketch: Tensor, gradient: Tensor | None) -> None:
            if gradient is not None and not noted:
                norms = (
                    gradient.detach().reshape(-1, gradient.shape[-1])[:_MOST_ROWS].norm(dim=1).float().cpu()[:, None]
                )
                parts.append(torch.cat([torch.full_like(norms, micro_batch), norms, sketch], 1)[norms[:, 0] > 0])
                noted.append(None)

        for output in outputs:
            output.register_hook(partial(note, _sketch(output, _SKETCHED)))

    def take_sketches(self) -> bytes:
        parts, self._parts = self._parts, defaultdict(list)
        alike = {
            place: [part for part in tensors if part.dtype == tensors[0].dtype]
            for place, tensors in parts.items()
            if tensors
        }
        return save({place: torch.cat(tensors) for place, tensors in alike.items()})

    def _note(self, place: str, inputs: Any) -> Tensor | None:
        """Tokens are kept as they are, and other rows as one number each. What has a history is no sample."""
        first = next((leaf for leaf in tree_leaves(inputs) if _is_plain(leaf) and leaf.dim() and leaf.numel()), None)
        if first is None or first.grad_fn is not None or first.is_complex():
            return None
        if first.dtype in (torch.int32, torch.int64):
            self._parts[place].append(first.flatten().long().cpu())
        else:
            self._parts[place].append((sketch := _sketch(first, 1))[sketch != 0])  # rows of zeros are padding
        return first
