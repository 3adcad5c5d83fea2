"""A plain run of the reference. It shows what a call returns and changes, and whether it is a valid call at all.

On a GPU an index out of range is no exception: it trips an assert that ends all later work in the process.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.ops.running import Pass, run
from peat_lightning.step.state import isolated_rng
from peat_lightning.support.deadline import require_time
from peat_lightning.support.randomness import private_generator
from peat_lightning.support.tensors import is_plain, like, same_bits, with_strides
from peat_lightning.support.torch_names import (
    DispatchMode,
    as_written,
    name_of,
    storage_address,
    tree_leaves,
    tree_map,
    version_of,
)

#: A loss scale puts the largest FP16 gradient here, which leaves intermediates a factor of 16 to the maximum.
_SCALED_GRADIENT = 2.0**12
_FEW_ELEMENTS = 8
#: These assert on floats too.
WITH_A_DOMAIN = (
    "binary_cross_entropy",
    "multinomial",
    "bernoulli",
    "bernoulli_",
    "poisson",
    "_assert_async",
    "multilabel_margin_loss_backward",
)


class InRange(DispatchMode):
    """Each op that may assert on an accelerator runs on the CPU first, where it raises instead.

    That covers every tensor that a function reaches, be it an argument, a closure's or one that it makes itself.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _may_assert(op, [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]):
            try:
                with isolated_rng(torch.device("cpu")):
                    op(*tree_map(_on_cpu, args), **tree_map(_on_cpu, kwargs))
            except RuntimeError as error:
                if not isinstance(error, NotImplementedError) and "not implemented" not in str(error):
                    raise
        return op(*args, **kwargs)


@contextmanager
def in_range_on(device: torch.device) -> Iterator[None]:
    with ExitStack() as careful:
        if device.type != "cpu":
            careful.enter_context(as_written())
            careful.enter_context(InRange())
        yield


def _may_assert(op: Any, tensors: list[Tensor]) -> bool:
    if op.namespace != "aten" or op.is_view or torch.Tag.pointwise in op.tags or all(t.is_cpu for t in tensors):
        return False
    return name_of(op) in WITH_A_DOMAIN or any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors)


def _on_cpu(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.to("cpu", copy=True)
    return torch.device("cpu") if isinstance(leaf, torch.device) else leaf


class DryRun(NamedTuple):
    returned: Any
    outputs: Results
    #: The outputs that have a gradient, and the arguments that were changed in place, as they are afterwards.
    differentiable: list[str]
    updated: Results
    #: See `views_among`.
    views: set[tuple[str, str]]


def views_among(outputs: Results, arguments: Results) -> set[tuple[str, str]]:
    """Each output with the argument whose memory it shares, or with an earlier output that begins where it does."""
    dense = {name: tensor for name, tensor in outputs.items() if is_plain(tensor) and tensor.numel()}
    bases = {storage_address(tensor): name for name, tensor in arguments.items() if is_plain(tensor)}
    starts: dict[object, str] = {}
    views = {(name, bases[storage_address(t)]) for name, t in dense.items() if storage_address(t) in bases}
    firsts = {name: starts.setdefault((storage_address(t), t.storage_offset()), name) for name, t in dense.items()}
    return views | {(name, first) for name, first in firsts.items() if name != first}


def is_leaf_error(error: BaseException) -> bool:
    return "leaf Variable" in str(error) and "in-place" in str(error)


def dry_run(call: Call, *, backward: bool = True) -> DryRun:
    """Raises whatever the reference does. A built-in op runs in FP32, which every device has a kernel for."""
    require_time()
    wide = call.to(torch.float32) if isinstance(call.op, BuiltinOp) else call
    operands = wide.differentiable if backward else []

    def attempt(writable: Collection[str]) -> tuple[Pass, dict[str, int]]:
        copied = {name: like(t, t) if name in call.op.written(call) else t.detach() for name, t in wide.tensors.items()}
        copies = wide.replace(copied)
        versions = {name: 0 if name in writable else version_of(tensor) for name, tensor in copies.tensors.items()}
        with in_range_on(call.device):
            return Pass(copies, operands, writable=writable), versions

    try:
        ran, versions = attempt(())
    except RuntimeError as error:
        if not is_leaf_error(error):
            raise
        ran, versions = attempt([operand.argument for operand in operands])
    after = {name: t for name, t in ran.call.tensors.items() if name in call.op.written(call)}
    is_written = {name: version_of(tensor) > versions[name] for name, tensor in after.items()}
    updated = {n: t.detach() for n, t in after.items() if is_written[n] or not same_bits(t.detach(), wide[n])}
    differentiable = [name for name, output in ran.outputs.items() if output.requires_grad]
    return DryRun(
        ran.returned,
        {name: t.detach() for name, t in ran.outputs.items()},
        differentiable,
        updated,
        views_among(ran.outputs, ran.call.tensors),
    )


def drawn_gradients(call: Call, ran: DryRun, seed: int = 0) -> Call:
    """The call with a dO for each output that has a gradient. It differs by element, and is never just 1."""
    generator, drawn = private_generator(seed), {}
    for name in ran.differentiable:
        output = ran.outputs[name]
        kind = torch.complex64 if output.is_complex() else torch.float32
        if output.numel() > _FEW_ELEMENTS:
            values = torch.randn(output.shape, generator=generator, dtype=kind, device="cpu")
        else:
            values = 0.55 + 0.4 * torch.rand(output.shape, generator=generator, dtype=torch.float32, device="cpu")
        drawn[name] = values.to(output.device, output_dtype(call, output))
    return call.but(grad_outputs=drawn, loss_scale=1.0)


def output_dtype(call: Call, rehearsed: Tensor) -> torch.dtype:
    return call.input.dtype if isinstance(call.op, BuiltinOp) else rehearsed.dtype


def loss_scaled(call: Call, dtypes: dict[str, torch.dtype], *, only_down: bool = False) -> Call:
    """dO in the outputs' `dtypes`. In FP16 it is scaled by a power of two, as training would."""
    is_fp16 = torch.float16 in call.dtypes or call.autocast == torch.float16
    if not is_fp16 and call.loss_scale == 1 and all(t.dtype == dtypes[name] for name, t in call.grad_outputs.items()):
        return call
    wide = {name: t if t.is_complex() else t.float() for name, t in call.grad_outputs.items()}
    scale = 1.0
    if wide and is_fp16:
        largest = _largest_gradient(call.but(grad_outputs=wide)) / call.loss_scale
        if 0 < largest < math.inf:
            scale = 2.0 ** min(math.floor(math.log2(_SCALED_GRADIENT / largest)), 0 if only_down else 100)
    scaled = {name: (tensor * (scale / call.loss_scale)).to(dtypes[name]) for name, tensor in wide.items()}
    laid_out = {n: with_strides(t, call.grad_outputs[n].stride(), t.device) for n, t in scaled.items()}
    return call.but(grad_outputs=laid_out, loss_scale=scale)


def _largest_gradient(call: Call) -> float:
    with in_range_on(call.device):
        try:
            results = run(call.to(torch.float32))
        except RuntimeError:  # it casts to FP16 itself, and cannot take anything else
            results = run(call)
    gradients = [*call.grad_outputs.values(), *(results[operand.gradient] for operand in call.differentiable)]
    return max((float(gradient.abs().max()) for gradient in gradients if gradient.numel()), default=0.0)
