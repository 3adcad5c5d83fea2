"""Fused ops, each with a reference, correct kernels and planted bugs, and the tensors that they run on."""

import torch
import torch.nn.functional as F

from zoo.fused_ops_layers import LAYERS, rope
from zoo.fused_ops_losses import LOSSES
from zoo.fused_ops_mixers import MIXERS

FUSED_OPS = LAYERS | LOSSES | MIXERS
MODEL = "HuggingFaceTB/SmolLM2-135M"
SAMPLES, TOKENS, VOCABULARY = 2, 64, 2048


def random_tensors(seed=0, tokens=16, width=48, heads=4, vocabulary=64):
    """Small stand-ins for `smollm2_tensors`."""
    generator = torch.Generator().manual_seed(seed)

    def drawn(names, *shape, size=1.0):
        return {name: size * torch.randn(shape, generator=generator) for name in names.split()}

    angles = _positions(tokens)[..., None] * torch.logspace(0, -3, 8).repeat(2)
    return _completed(
        drawn("residual attended normed d_residual d_normed", SAMPLES, tokens, width)
        | drawn("gate up d_activation", SAMPLES, tokens, 2 * width, size=2.0)
        | drawn("q d_q d_attention", SAMPLES, heads, tokens, 16, size=2.0)
        | drawn("k d_k v", SAMPLES, heads // 2, tokens, 16, size=2.0)
        | drawn("projection", width, width, size=width**-0.5)
        | drawn("first second", 4 * width, width, size=width**-0.5)
        | drawn("d_projection", width, width, size=1e-4)
        | drawn("d_norm_weight", width, size=1e-4)
        | drawn("norm_weight", width)
        | drawn("hidden early", SAMPLES * tokens, width)
        | drawn("head", vocabulary, width, size=0.3)
        | {"labels": torch.randint(vocabulary, (SAMPLES * tokens,), generator=generator)}
        | {"cos": angles.cos(), "sin": angles.sin()}
    )


def smollm2_tensors(text, layer):
    """What one layer and the head see in a step on `text`. The vocabulary is cut to the likeliest words."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(MODEL)(text)["input_ids"][: SAMPLES * TOKENS + 1])
    block, seen = model.model.layers[layer], {}
    attention, mlp = block.self_attn, block.mlp
    watched = {"q": attention.q_proj, "k": attention.k_proj, "v": attention.v_proj, "o": attention.o_proj}
    watched |= {"gate": mlp.gate_proj, "up": mlp.up_proj, "down": mlp.down_proj, "last": model.model.norm}
    watched |= {"first norm": block.input_layernorm, "norm": block.post_attention_layernorm}
    for name, module in watched.items():
        module.register_forward_hook(lambda _, args, output, name=name: _keep(seen, name, args[0], output))
    positions = _positions(TOKENS)
    logits = model(ids[:-1].view(SAMPLES, TOKENS), position_ids=positions, use_cache=False).logits.flatten(0, 1)
    F.cross_entropy(logits, ids[1:]).backward()
    words = logits.detach().softmax(-1).mean(0).index_fill(0, ids, 2).topk(VOCABULARY).indices.sort().values
    cos, sin = model.model.rotary_emb(logits, positions)

    def heads(x):
        return x.unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)

    upstream = {"d_activation": seen["down in"], "d_normed": seen["norm"], "d_residual": seen["o"]}
    upstream = {name: x.grad for name, x in upstream.items()}
    upstream |= {f"d_{name}": heads(seen[name].grad) for name in "qk"} | {"d_attention": heads(seen["o in"].grad)}
    tensors = {name: 1024 * grad for name, grad in upstream.items()}  # a loss scale, as FP16 needs
    tensors |= {name: heads(seen[name]) for name in "qkv"} | {"cos": cos, "sin": sin}
    tensors |= {"residual": seen["first norm in"], "attended": seen["o"], "normed": seen["norm"]}
    tensors |= {"gate": seen["gate"], "up": seen["up"], "first": mlp.up_proj.weight, "second": mlp.down_proj.weight.T}
    for name, weight in {"projection": attention.o_proj.weight, "norm_weight": watched["norm"].weight}.items():
        tensors |= {name: weight, f"d_{name}": weight.grad}
    tensors |= {"hidden": seen["last"].flatten(0, 1), "early": model.model.norm(seen["norm in"]).flatten(0, 1)}
    tensors |= {"head": model.lm_head.weight[words], "labels": torch.searchsorted(words, ids[1:])}
    return _completed({name: tensor.detach().contiguous() for name, tensor in tensors.items()})


def _keep(seen, name, argument, output):
    if name not in seen:
        seen[f"{name} in"], seen[name] = argument, output
        argument.retain_grad()
        output.retain_grad()


def _positions(tokens):
    """The samples are stretches of one text, so each has a RoPE table of its own."""
    return torch.arange(SAMPLES * tokens).view(SAMPLES, tokens)


def _completed(t):
    """Adds what the model lacks, such as experts and moments, made from what it has."""
    width = t["normed"].shape[-1]
    t["hot_gate"] = t["gate"] * max(1, 16 / t["gate"].max())  # as in the layers that have massive activations
    t["turned_q"], t["turned_k"] = rope(t["q"], t["k"], t["cos"], t["sin"])
    t["scale"], t["shift"] = t["normed"][:, 1].tanh(), t["normed"][:, 2]
    t["lora_down"], t["lora_up"] = t["first"][:16], t["second"][:16].T.contiguous() / 4
    t["experts"] = torch.stack([t["first"].roll(-i * width // 2, 0)[:width] for i in range(4)])
    t["router"], t["second"] = t["first"][-4:], t["second"].T.contiguous()
    t["logits"], t["teacher"] = t["hidden"] @ t["head"].T, torch.lerp(t["hidden"], t["early"], 0.3) @ t["head"].T
    t["labels"], t["loss_scale"] = t["labels"].index_fill(0, torch.tensor([0, 1, 2, 9]), -100), torch.tensor(1024.0)
    for i, grad in enumerate((t["d_projection"], t["d_norm_weight"])):
        t[f"mean_{i}"], t[f"square_{i}"] = grad.roll(1, -1) / 3, (grad.square() + grad.roll(1, -1).square()) / 4
    return t
