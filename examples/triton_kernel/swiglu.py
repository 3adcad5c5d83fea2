"""SwiGLU in Triton, with its backward pass."""

import torch
import triton
import triton.language as tl

BLOCK = 4096


@triton.jit
def _forward(gate_ptr, up_ptr, out_ptr, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < size
    gate, up = tl.load(gate_ptr + offsets, mask).to(tl.float32), tl.load(up_ptr + offsets, mask).to(tl.float32)
    tl.store(out_ptr + offsets, gate * tl.sigmoid(gate) * up, mask)


@triton.jit
def _backward(gate_ptr, up_ptr, grad_ptr, d_gate_ptr, d_up_ptr, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < size
    gate, up = tl.load(gate_ptr + offsets, mask).to(tl.float32), tl.load(up_ptr + offsets, mask).to(tl.float32)
    grad, sigmoid = tl.load(grad_ptr + offsets, mask).to(tl.float32), tl.sigmoid(gate)
    tl.store(d_gate_ptr + offsets, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), mask)
    tl.store(d_up_ptr + offsets, grad * gate * sigmoid, mask)


def _launch(kernel, *tensors):
    size = tensors[0].numel()
    kernel[(triton.cdiv(size, BLOCK),)](*tensors, size, BLOCK)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        if gate.shape != up.shape:
            raise ValueError("gate and up must have one shape")
        gate, up = gate.contiguous(), up.contiguous()
        ctx.save_for_backward(gate, up)
        _launch(_forward, gate, up, output := torch.empty_like(gate))
        return output

    @staticmethod
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        d_gate, d_up = torch.empty_like(gate), torch.empty_like(up)
        _launch(_backward, gate, up, grad.contiguous(), d_gate, d_up)
        return d_gate, d_up


def swiglu(gate, up):
    return SwiGLU.apply(gate, up)
