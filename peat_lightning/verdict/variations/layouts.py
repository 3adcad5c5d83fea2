"""The same values, laid out otherwise in memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from peat_lightning.ops.call import Call
from peat_lightning.support.tensors import with_strides
from peat_lightning.verdict.variations.variation import (
    Pairing,
    Variation,
    accepted,
    free_tensors,
    groups,
    module_tensors,
    varied,
)

Layout = Callable[[Tensor], Tensor]
#: In elements. Both keep the 16-byte alignment that any view of whole rows has.
_OFFSET, _PADDING = 64, 16


def _sliced(tensor: Tensor) -> Tensor:
    return with_strides(tensor, tuple(2 * stride for stride in tensor.contiguous().stride()), tensor.device)


def _padded_rows(tensor: Tensor) -> Tensor:
    """As one third of a fused projection is: dense rows, with gaps between."""
    if tensor.dim() < 2:
        return tensor
    wider = torch.empty(*tensor.shape[:-1], tensor.shape[-1] + _PADDING, device="meta")
    return with_strides(tensor, wider.stride(), tensor.device)


def _transposed(tensor: Tensor) -> Tensor:
    if tensor.dim() < 2:
        return tensor
    first, second = (0, 1) if tensor.shape[-2:].numel() == 1 else (-2, -1)
    return tensor.transpose(first, second).contiguous().transpose(first, second)


def _permuted(tensor: Tensor) -> Tensor:
    """As attention's heads are, once they are split off."""
    return tensor.transpose(-3, -2).contiguous().transpose(-3, -2) if tensor.dim() > 2 else tensor


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 3 else tensor


def _offset(tensor: Tensor) -> Tensor:
    return tensor.new_empty(_OFFSET + tensor.numel())[_OFFSET:].view(tensor.shape).copy_(tensor)


def _dense(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _expanded(tensor: Tensor, dim: int) -> Tensor:
    return tensor.narrow(dim, 0, 1).contiguous().expand_as(tensor) if tensor.dim() and tensor.numel() else tensor


_EACH: Mapping[str, tuple[str, Layout]] = {
    "sliced": ("a sliced {}", _sliced),
    "transposed": ("a transposed {}", _transposed),
    "permuted": ("a permuted {}", _permuted),
    "padded_rows": ("padded rows in {}", _padded_rows),
    "offset": ("a storage offset in {}", _offset),
}
_ALL: Mapping[str, tuple[Layout, Pairing]] = {
    "transposed": (_transposed, Pairing.LEAD),
    "padded": (_padded_rows, Pairing.PARTNER),
    "contiguous": (_dense, Pairing.ALONE),
    "channels-last": (_channels_last, Pairing.ALONE),
}


def layouts(call: Call) -> Iterator[Variation]:
    """A module owns its tensors: sharding puts them at an offset, and `to` makes them channels-last, but no more.

    A weight that is passed in may also be a transpose or a shard of columns. Nothing gives it every second element.
    """
    held, weights = module_tensors(call), {o.argument for o in call.operands if o.phase == "weight_grad"}
    for key, (layout, pairing) in _ALL.items():
        names = [name for name in call.tensors if name not in held or pairing is Pairing.ALONE]
        make = partial(_laid_out, call, layout, names, True)
        yield Variation(f"layout.{key.replace('-', '_')}", f"{key} operands", make, keeps_answer=True, pairing=pairing)
    for label, members in (*groups(call, lambda name, tensor: tensor.numel() > 1).items(), ("dO", [])):
        for key, (name, layout) in _EACH.items():
            if not (key != "offset" and held & {*members}) and not (key == "sliced" and weights & {*members}):
                make = partial(_laid_out, call, layout, members, not members)
                yield Variation(
                    f"layout.{key}[{label}]", name.format(label), make, keeps_answer=True, pairing=Pairing.RANDOM
                )
    for output in list(call.grad_outputs)[:4] if len(call.grad_outputs) > 1 else ():
        label = "dO" + output.removeprefix(call.op.output)  # a kernel may read every dO by the strides of one
        padded = partial(call.but, grad_outputs={**call.grad_outputs, output: _padded_rows(call.grad_outputs[output])})
        yield Variation(f"layout.padded_rows[{label}]", f"padded rows in {label} alone", padded, keeps_answer=True)
    expanded = partial(_with_gradients, call, partial(_expanded, dim=-1))
    yield Variation("layout.expanded[dO]", "an expanded dO", expanded)
    of_sum = partial(_with_gradients, call, lambda t: t.new_ones(()).expand_as(t))
    yield Variation("layout.of_sum[dO]", "the dO of a sum", of_sum)
    inputs = [name for name in call.tensors if name in free_tensors(call) and call[name].dim() > 1]
    for name in [o.argument for o in call.operands if o.argument in inputs and o.phase == "input_grad"][:3]:
        yield Variation(f"layout.expanded[{name}]", f"an expanded {name}", partial(_with_expanded, call, name))


def _laid_out(call: Call, layout: Layout, names: Sequence[str], with_gradients: bool) -> Call | None:
    changed = call.replace({name: layout(call[name]) for name in names if call[name].dim()})
    if with_gradients:
        changed = changed.but(grad_outputs={n: layout(t) if t.dim() else t for n, t in call.grad_outputs.items()})
    before, after = ([*each.tensors.values(), *each.grad_outputs.values()] for each in (call, changed))
    is_new = list(map(_layout_of, before)) != list(map(_layout_of, after))
    return changed if is_new and (not names or accepted(changed)) else None


def _layout_of(tensor: Tensor) -> list[int]:
    strides = (stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
    return [int(tensor.storage_offset()), *strides]


def _with_gradients(call: Call, change: Layout) -> Call | None:
    changed = {name: change(tensor) for name, tensor in call.grad_outputs.items()}
    return varied(call.but(grad_outputs=changed, loss_scale=1.0)) if changed else None


def _with_expanded(call: Call, name: str) -> Call | None:
    return varied(call, {name: _expanded(call[name], 0)}) if len(call[name]) > 1 else None


VARIES = {"layout": layouts}
