"""Opens an op into simpler ones, so that each place where it rounds is a call on the tape."""

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from peat_lightning.support import torch_names
from peat_lightning.support.torch_names import OpOverload, name_of, parameters_of, written_parameters

aten = torch.ops.aten
Dims = list[int] | None

#: Fused ops that torch's core set leaves whole. An older torch may lack some.
_FUSED = """
    logsumexp native_layer_norm native_layer_norm_backward native_group_norm
    native_group_norm_backward native_batch_norm native_batch_norm_backward _native_batch_norm_legit
    _native_batch_norm_legit_no_training _batch_norm_with_update _batch_norm_no_update batch_norm_backward
    _fused_rms_norm _fused_rms_norm_backward _weight_norm_interface gelu gelu_backward elu linalg_vector_norm
    nll_loss_forward nll_loss_backward nll_loss2d_forward addmm addmv baddbmm lerp addcdiv addcmul native_dropout
    _thnn_fused_lstm_cell
"""
#: Each is exact or a plain sum, and cheaper whole; or its decomposition is for export, and returns something else.
_WHOLE = """
    detach embedding embedding_dense_backward index_add index_copy index_fill sum dot mv zeros ones zeros_like ones_like
    new_zeros new_ones fill masked_fill select_backward slice_backward stack tril triu roll im2col col2im
    empty_like new_empty _unsafe_index _unsafe_view _scaled_dot_product_flash_attention_for_cpu
"""
#: A row whose largest logit is this or less is hidden whole by a mask.
_MASKED = -1e4


def decomposition(op: OpOverload) -> Callable[..., Any]:
    """A function that computes `op` from other ops, or returns NotImplemented."""
    if op in _table():
        return _table()[op]
    if name_of(op).startswith("_foreach_"):
        return partial(torch_names.call_generic_kernel, op)
    if pure := _out_of_place(op):
        return lambda target, *args, **kwargs: target.copy_(pure(target, *args, **kwargs))
    return op.decompose


@cache
def _table() -> dict[OpOverload, Callable[..., Any]]:
    theirs = torch_names.torch_decompositions(getattr(aten, name) for name in _FUSED.split() if hasattr(aten, name))
    whole = set(_WHOLE.split())
    ops = (op for op in theirs if isinstance(op, OpOverload) and name_of(op) not in whole)
    kept = {op: theirs[op] for op in ops if not op.is_view and not _out_of_place(op)}
    return kept | {
        aten._efficientzerotensor.default: torch.zeros,  # it has no storage, and reading it crashes
        aten.mean.default: _mean,
        aten.mean.dim: _mean,
        aten.var_mean.correction: _var_mean,
        aten.var.correction: lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
        aten.masked_select.default: _masked_select,
        aten.index.Tensor: _index,
        aten.index_put.default: _index_put,
        aten._index_put_impl_.default: _index_put_in_place,
        aten._scaled_mm.default: _scaled_mm,
        **({aten._grouped_mm.default: _grouped_mm} if hasattr(aten, "_grouped_mm") else {}),
        aten._softmax.default: partial(_softmax, logarithm=False),
        aten._log_softmax.default: partial(_softmax, logarithm=True),
        aten._softmax_backward_data.default: _softmax_backward,
    }


@cache
def _out_of_place(op: OpOverload) -> OpOverload | None:
    name = name_of(op)
    if not name.endswith("_") or name == "copy_" or torch.Tag.inplace_view in op.tags:
        return None
    if len(written_parameters(op)) != 1 or (family := getattr(aten, name[:-1], None)) is None:
        return None
    overloads = (getattr(family, overload) for overload in family.overloads())
    return next((pure for pure in overloads if parameters_of(pure) == parameters_of(op)), None)


def _computed(x: Tensor) -> Tensor:
    """PyTorch computes in FP32 inside an op on halves."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _count(x: Tensor, dim: list[int] | None) -> int:
    return math.prod(x.shape[axis] for axis in dim) if dim and x.dim() else x.numel()


def _mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return (_computed(x).sum(dim, keepdim) / _count(x, dim)).to(dtype or x.dtype)


def _var_mean(x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    mean = _computed(x).mean(dim, True)
    freedom = max(_count(x, dim) - (1 if correction is None else correction), 0)
    variance = (x - mean).abs().square().sum(dim, keepdim) / freedom
    return variance.to(x.real.dtype), mean.view(variance.shape).to(x.dtype)


def _softmax(x: Tensor, dim: int, half_to_float: bool, *, logarithm: bool) -> Any:
    """A fused kernel saves the log-sum-exp in FP32, whose rounding grows with the logits and moves their whole row.

    So it is computed twice here. The difference is zero in the answer, and that rounding in each noisy draw.
    """
    if not x.numel():
        return NotImplemented
    values = _computed(x).contiguous()
    peak = values.amax(dim, True)
    shifted = values - peak
    weights = shifted.exp()
    total = weights.sum(dim, True)
    log_total, held = total.log(), peak.masked_fill(peak <= _MASKED, 0)
    slip = ((log_total + held) - (log_total + held)) / 2
    result = shifted - (log_total + slip) if logarithm else weights / (total * slip.exp())
    return result if half_to_float else result.to(x.dtype)


def _softmax_backward(grad: Tensor, probabilities: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    grad, probabilities = _computed(grad), _computed(probabilities)
    return ((grad - (grad * probabilities).sum(dim, True)) * probabilities).to(dtype).contiguous()


def _grouped_mm(a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """The experts' product, which has no FP64 kernel. `offs` divides a's rows, b's columns, or the sum between them."""
    if bias is not None or out_dtype not in (None, a.dtype):
        return NotImplemented
    if offs is None:
        return a.bmm(b)
    spans = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    if a.dim() == b.dim():
        return torch.stack([a[:, span] @ b[span] for span in spans])
    product = a.new_zeros(a.shape[-2], b.shape[-1])
    for group, span in enumerate(spans):
        if a.dim() == 2:
            product[span] = a[span] @ b[group]
        else:
            product[:, span] = a[group] @ b[:, span]
    return product


def _scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *more: Any) -> Any:
    """FP8's product, with a scale for each tensor, row or block. Swizzled scales are a device's own business."""
    bias, scale_result, out_dtype = (*more, None, None, None)[:3]
    pairs = [(x, scale.view(1, 1) if scale.numel() == 1 else scale) for x, scale in ((a, scale_a), (b, scale_b))]
    fits = all(s.dim() == 2 and not (len(x) % len(s) or x.shape[1] % s.shape[1]) for x, s in pairs)
    if not fits or scale_result is not None or scale_a.itemsize == 1:
        return NotImplemented
    left, right = (
        x.float() * s.repeat_interleave(len(x) // len(s), 0).repeat_interleave(x.shape[1] // s.shape[1], 1)
        for x, s in pairs
    )
    return (left @ right if bias is None else left @ right + bias).to(out_dtype or a.dtype)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8) and index.dim() > 0


def _positions(indices: list[Any]) -> list[Any]:
    """Masks go through `nonzero`, the one place where a replay has to keep a shape from changing."""
    return [part for index in indices for part in (index.nonzero().unbind(1) if _is_mask(index) else [index])]


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


def _index(x: Tensor, indices: list[Tensor | None]) -> Any:
    return aten.index(x, _positions(indices)) if any(map(_is_mask, indices)) else NotImplemented


def _index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    if values.dim() == 0 or not any(map(_is_mask, indices)):
        return NotImplemented
    return aten.index_put(x, _positions(indices), values, accumulate)


def _index_put_in_place(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Any:
    return x.copy_(aten.index_put(x, indices, values, accumulate))
