"""What the fused ops of the zoo are built from."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map_only


class FusedOp(NamedTuple):
    reference: Callable
    #: Kernels by name: two or more of different algebra, and those with a planted bug.
    correct: dict[str, Callable]
    faulty: dict[str, Callable]
    #: The names of its tensors. A star marks one that needs a gradient, and a bar one that stays in FP32.
    arguments: str
    #: The names of its outputs' gradients. With none they are drawn.
    upstream: str = ""

    def example(self, tensors, dtype):
        """Its arguments and dO."""

        def argument(name):
            tensor = tensors[name.strip("*|")].clone()
            narrow = tensor.is_floating_point() and "|" not in name
            return (tensor.to(dtype) if narrow else tensor).requires_grad_("*" in name)

        upstream = [tensors[name] for name in self.upstream.split()]
        return [argument(name) for name in self.arguments.split()], upstream or None


def in_fp32(function, result=None):
    """A kernel that computes in FP32 and rounds once, to the dtype of its first argument unless `result` is given."""

    def kernel(*args):
        outputs = function(*[x.float() if x.is_floating_point() else x for x in args])
        return tree_map_only(torch.Tensor, lambda output: output.to(result or args[0].dtype), outputs)

    return kernel


def by_hand(forward, backward, store=torch.Tensor.to, result=None):
    """A kernel with a backward of its own, from the arguments and dO. Both work in FP32, and `store` rounds."""

    def wide(tensors):
        return [x.float() if x.is_floating_point() else x for x in tensors]

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            ctx.save_for_backward(*args)
            return tree_map_only(torch.Tensor, lambda y: store(y, result or args[0].dtype), forward(*wide(args)))

        @staticmethod
        def backward(ctx, *upstream):
            args = ctx.saved_tensors
            grads = [store(g, x.dtype) for g, x in zip(backward(*wide(args), *wide(upstream)), args, strict=False)]
            return *grads, *[None] * (len(args) - len(grads))

    return Kernel.apply


def truncated(values, dtype):
    """Toward zero. An FP32 result, which a kernel has no cause to round, loses as many bits as TF32 does."""
    kept = 7 if dtype == torch.bfloat16 else 10
    return (values.contiguous().view(torch.int32) & -(1 << 23 - kept)).view(torch.float32).to(dtype)


def through(values, dtype):
    """Rounded to `dtype` on the way forward only."""
    return values + (values.to(dtype).to(values.dtype) - values).detach()
