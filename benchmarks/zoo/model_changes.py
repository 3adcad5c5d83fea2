"""Changes to whole models: correct ones, and twelve bugs for a Llama, each with the module to blame."""

from types import MethodType

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface
from transformers.models.llama import modeling_llama

from zoo.parts import on_gradient, truncated


def sdpa(model):
    model.set_attn_implementation("sdpa")


def _fused_rms_norm(self, x):
    wide = x.float()
    scale = (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1] + self.variance_epsilon).sqrt()
    return (wide / scale * self.weight.float()).to(self.weight.dtype)


def _fused_batch_norm(self, x):
    wide = x.float()
    variance, mean = torch.var_mean(wide, (0, 2, 3), correction=0)
    count = x.numel() / x.shape[1]
    with torch.no_grad():
        self.num_batches_tracked += 1
        for running, new in ((self.running_mean, mean), (self.running_var, variance * count / (count - 1))):
            running.copy_(running.float().lerp(new, self.momentum))
    scale = self.weight.float() / (variance + self.eps).sqrt()
    return ((wide - mean[:, None, None]) * scale[:, None, None] + self.bias.float()[:, None, None]).to(x.dtype)


def fused_norms(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.forward = MethodType(_fused_batch_norm, module)
        elif hasattr(module, "variance_epsilon"):
            module.forward = MethodType(_fused_rms_norm, module)


def _fused_mlp(self, x, spoil=lambda gate, up, product: product):
    gate, up = self.gate_proj(x).float(), self.up_proj(x).float()
    return self.down_proj(spoil(gate, up, gate / (1 + (-gate).exp()) * up).to(x.dtype))


def everything(model):
    """Every block's norms, MLP and attention."""
    sdpa(model)
    fused_norms(model)
    for layer in model.model.layers:
        layer.mlp.forward = MethodType(_fused_mlp, layer.mlp)


def _forward(function):
    def plant(model, name):
        module = model.get_submodule(name)
        module.forward = MethodType(function, module)

    return plant


def _in_mlp(spoil):
    return _forward(lambda self, x: _fused_mlp(self, x, spoil))


def _norm_without_a_term(self, x):
    scale = x.float().square().mean(-1, True).add(self.variance_epsilon).rsqrt().detach()
    return (x.float() * scale * self.weight.float()).to(x.dtype)


def _norm_without_a_tail(self, x):
    squares = x.float().square()[..., : x.shape[-1] * 8 // 9].sum(-1, True) / x.shape[-1]
    return (x.float() * (squares + self.variance_epsilon).rsqrt() * self.weight.float()).to(x.dtype)


def _norm_with_a_large_weight_gradient(self, x):
    wide = x.float()
    normalised = wide * wide.square().mean(-1, True).add(self.variance_epsilon).rsqrt()
    return (normalised * on_gradient(self.weight.float(), lambda gradient: 1.05 * gradient)).to(x.dtype)


def _in_rope(spoil):
    """A patch of the function for the whole process, which only one layer's call shows."""

    def plant(model, name):
        inside, plain = [], modeling_llama.apply_rotary_pos_emb
        model.get_submodule(name).register_forward_pre_hook(lambda *_: inside.append(True))
        model.get_submodule(name).register_forward_hook(lambda *_: inside.clear())
        modeling_llama.apply_rotary_pos_emb = lambda *args: spoil(plain, *args) if inside else plain(*args)

    return plant


def _rope_backward_unrotated(plain, q, k, cos, sin):
    rotated_q, rotated_k = plain(q, k, cos, sin)
    return rotated_q, rotated_k.detach() + (k - k.detach())


def _in_attention(spoil):
    def plant(model, name):
        target = model.get_submodule(name)

        def attention(module, q, k, v, mask, scaling, **options):
            q, k, v = spoil(q, k, v) if module is target else (q, k, v)
            output = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
            return output.transpose(1, 2).contiguous(), None

        AttentionInterface.register("planted", attention)
        model.set_attn_implementation("planted")

    return plant


def _in_loss(spoil):
    def plant(model, name):
        def loss(logits, labels, **options):
            return spoil(
                F.cross_entropy(logits[:, :-1].float().flatten(0, 1), labels[:, 1:].flatten(), reduction="none")
            )

        model.loss_function = loss

    return plant


def _without_last_columns(tensor):
    return tensor * (torch.arange(tensor.shape[-1], device=tensor.device) < tensor.shape[-1] * 11 // 12)


#: By name: the module, with its depth as a share of the model's, and what plants the bug there.
BUGS = {
    "a norm's sum lacks its tail": (0.0, "input_layernorm", _forward(_norm_without_a_tail)),
    "a norm's dA lacks a term": (0.4, "post_attention_layernorm", _forward(_norm_without_a_term)),
    "a norm's dW is 5% too large": (0.99, "input_layernorm", _forward(_norm_with_a_large_weight_gradient)),
    "SwiGLU truncates to 7 significant bits": (
        0.1,
        "mlp",
        _in_mlp(lambda g, u, y: y + (truncated(y.detach(), 6) - y.detach())),
    ),
    "SwiGLU's backward drops its tail": (0.5, "mlp", _in_mlp(lambda g, u, y: on_gradient(y, _without_last_columns))),
    "SwiGLU's gate gradient lacks a term": (
        0.9,
        "mlp",
        _in_mlp(lambda g, u, y: g * g.sigmoid().detach() * u),
    ),
    "RoPE turns the wrong way": (0.2, "self_attn", _in_rope(lambda plain, q, k, cos, sin: plain(q, k, cos, -sin))),
    "RoPE's dK is not turned back": (0.7, "self_attn", _in_rope(_rope_backward_unrotated)),
    "attention's scale is 3% off": (0.3, "self_attn", _in_attention(lambda q, k, v: (q * 1.03, k, v))),
    "attention's dV lacks its last keys": (
        0.8,
        "self_attn",
        _in_attention(lambda q, k, v: (q, k, on_gradient(v, lambda g: _without_last_columns(g.mT).mT))),
    ),
    "the loss divides by one token too many": (None, "", _in_loss(lambda each: each.sum() / (len(each) + 1))),
    "the loss's gradient lacks the first token": (
        None,
        "",
        _in_loss(lambda each: torch.cat([each[:1].detach(), each[1:]]).mean()),
    ),
}


def planted(name, model):
    """The module to blame, and the change."""
    depth, leaf, plant = BUGS[name]
    module = leaf if depth is None else f"model.layers.{int(depth * len(model.model.layers))}.{leaf}"
    return module, lambda copy: plant(copy, module)


def liger(model):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(model=model, swiglu=model.device.type == "cuda")  # the interpreter cannot run that one
