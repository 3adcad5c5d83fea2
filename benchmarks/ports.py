"""`check_model` on three real ports with real weights: each as it is, and with ten mistakes planted in it.

The first needs `pip install --no-deps litgpt`. A mistake counts as placed if the verdict names its module in the port.
"""

import argparse
import copy
import re
import sys
import time
import types
from importlib.util import find_spec, module_from_spec

import pandas as pd
import timm
import torch
import transformers
from torch import nn

from memory import added_peak, peak_memory
from peat_lightning import check_model
from tables import show

TEXT = "Small numerical errors pass a test with a guessed tolerance, and cost a training run weeks later. " * 3


def llama(blocks):
    if "litgpt" not in sys.modules:  # its own __init__ imports much that a model does not need
        sys.modules["litgpt"] = module_from_spec(find_spec("litgpt"))
    from litgpt.config import Config
    from litgpt.model import GPT
    from litgpt.scripts.convert_hf_checkpoint import copy_weights_hf_llama

    source, sizes = "HuggingFaceTB/SmolLM2-135M", {"num_hidden_layers": blocks} if blocks else {}
    original = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **sizes)
    config, state = Config.from_name("SmolLM2-135M", n_layer=original.config.num_hidden_layers, block_size=128), {}
    copy_weights_hf_llama(config, {}, state, original.state_dict())
    (port := GPT(config)).load_state_dict(state)
    return original, port, transformers.AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt")["input_ids"]


def picture():
    coarse = torch.randn(1, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    return nn.functional.interpolate(coarse, 224, mode="bicubic") / 2


def vit(blocks):
    sizes = {"num_hidden_layers": blocks} if blocks else {}
    original = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224", **sizes)
    options = {"depth": original.config.num_hidden_layers, "norm_layer": lambda width, **_: nn.LayerNorm(width, 1e-12)}
    port, inner = timm.models.VisionTransformer(**options), original.vit
    port.cls_token.data, port.pos_embed.data = (
        inner.embeddings.cls_token.data,
        inner.embeddings.position_embeddings.data,
    )
    pairs = [
        (port.patch_embed.proj, inner.embeddings.patch_embeddings.projection),
        (port.norm, inner.layernorm),
        (port.head, original.classifier),
    ]
    for ours, theirs in zip(port.blocks, inner.layers, strict=True):
        parts = [getattr(theirs.attention, f"{own}_proj") for own in "qkv"]
        ours.attn.qkv.load_state_dict(
            {key: torch.cat([getattr(own, key) for own in parts]) for key in ("weight", "bias")}
        )
        pairs += [(ours.norm1, theirs.layernorm_before), (ours.attn.proj, theirs.attention.o_proj)]
        pairs += [(ours.norm2, theirs.layernorm_after), (ours.mlp.fc1, theirs.mlp.fc1), (ours.mlp.fc2, theirs.mlp.fc2)]
    for ours, theirs in pairs:
        ours.load_state_dict(theirs.state_dict())
    return original, port, picture()


def resnet(_):
    original, port = (
        transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50"),
        timm.create_model("resnet50"),
    )
    places = {"embedder.embedder.convolution": "conv1", "embedder.embedder.normalization": "bn1", "classifier.1": "fc"}
    places |= {"shortcut.convolution": "downsample.0", "shortcut.normalization": "downsample.1"}
    places |= {
        f"layer.{i}.{theirs}": f"{ours}{i + 1}"
        for i in range(3)
        for theirs, ours in (("convolution", "conv"), ("normalization", "bn"))
    }

    def renamed(name):
        name = re.sub(
            r"encoder\.stages\.(\d)\.layers", lambda own: f"layer{int(own[1]) + 1}", name.removeprefix("resnet.")
        )
        return next(name.replace(theirs, ours) for theirs, ours in places.items() if theirs in name)

    port.load_state_dict({renamed(name): own for name, own in original.state_dict().items()})
    return original, port, picture()


def setting(name, value):
    return lambda module: setattr(module, name, value)


def editing(name, edit):
    return lambda module: getattr(module, name).data.copy_(edit(getattr(module, name).data.clone()))


def configured(**changes):
    def change(module):
        vars(config := copy.copy(module.config)).update(changes)
        module.config = config

    return change


def forward(function):
    return lambda module: setattr(module, "forward", types.MethodType(function, module))


def rope_base(module):
    from litgpt.model import build_rope_cache

    def swap(_, args):
        cos, sin = build_rope_cache(args[0].shape[1], 64, base=10_000)
        return args[0], cos[None], sin[None], *args[3:]

    module.register_forward_pre_hook(swap)


NOTHING, TRANSPOSED = editing("weight", torch.randn_like), editing("weight", lambda own: own.T.reshape(own.shape))
#: For each pair: how it is built, and for each mistake its module and the change to that.
PAIRS = {
    "litgpt's Llama": (
        llama,
        {
            "another epsilon": ("transformer.h.0.norm_1", setting("eps", 1e-6)),
            "another base for RoPE": ("transformer.h.3.attn", rope_base),
            "interleaved RoPE": ("transformer.h.1.attn", configured(rope_interleave=True)),
            "another scale of the scores": ("transformer.h.2.attn", configured(attention_scores_scalar=72)),
            "gate and up swapped": (
                "transformer.h.2.mlp",
                forward(lambda m, x: m.proj(nn.functional.silu(m.fc_2(x)) * m.fc_1(x))),
            ),
            "GELU for SiLU": (
                "transformer.h.4.mlp",
                forward(lambda m, x: m.proj(nn.functional.gelu(m.fc_1(x)) * m.fc_2(x))),
            ),
            "a transposed weight": ("transformer.h.1.attn.proj", TRANSPOSED),
            "a weight that never arrived": ("transformer.h.5.mlp.proj", NOTHING),
            "one added to a norm's weight": ("transformer.ln_f", setting("add_unit_offset", True)),
            "a stray detach": (
                "transformer.h.3.mlp",
                forward(lambda m, x: m.proj(nn.functional.silu(m.fc_1(x)).detach() * m.fc_2(x))),
            ),
        },
    ),
    "timm's ViT": (
        vit,
        {
            "another epsilon": ("blocks.0.norm1", setting("eps", 1e-6)),
            "GELU by tanh": ("blocks.2.mlp.act", setting("approximate", "tanh")),
            "other heads": ("blocks.1.attn", lambda m: vars(m).update(num_heads=6, head_dim=128)),
            "another scale of the scores": ("blocks.3.attn", lambda m: vars(m).update(fused_attn=False, scale=0.12)),
            "keys and values swapped": (
                "blocks.2.attn",
                lambda m: [
                    editing(n, lambda own: own.unflatten(0, (3, -1))[[0, 2, 1]].flatten(0, 1))(m.qkv)
                    for n in ("weight", "bias")
                ],
            ),
            "a bias that never arrived": ("blocks.4.mlp.fc2", editing("bias", torch.zeros_like)),
            "a transposed weight": ("blocks.5.attn.proj", TRANSPOSED),
            "BGR for RGB": ("patch_embed.proj", editing("weight", lambda own: own.flip(1))),
            "a norm after the block's branch": (
                "blocks.1",
                forward(lambda m, x, **_: (y := x + m.norm1(m.attn(x))) + m.mlp(m.norm2(y))),
            ),
            "a stray detach": (
                "blocks.3",
                forward(lambda m, x, **_: (y := x + m.attn(m.norm1(x))).detach() + m.mlp(m.norm2(y))),
            ),
        },
    ),
    "timm's ResNet-50": (
        resnet,
        {
            "another epsilon": ("layer2.1.bn2", setting("eps", 1e-3)),
            "the stride in the first convolution": ("layer3.0.conv1", None),
            "padding by reflection": ("layer1.1.conv2", setting("padding_mode", "reflect")),
            "pooling by the mean": ("maxpool", forward(lambda m, x: nn.functional.avg_pool2d(x, 3, 2, 1))),
            "a leaky ReLU": ("layer4.0.act1", forward(lambda m, x: nn.functional.leaky_relu(x))),
            "statistics that never arrived": ("layer1.2.bn3", lambda m: m.reset_running_stats()),
            "a transposed filter": ("layer2.2.conv2", editing("weight", lambda own: own.mT)),
            "a weight that never arrived": ("layer3.3.conv3", NOTHING),
            "a sum for a mean": ("global_pool", forward(lambda m, x: x.sum((2, 3)))),
            "a stray detach": ("layer4.1.act2", forward(lambda m, x: x.relu().detach())),
        },
    ),
}


def rows_for(name, blocks, *, mistakes):
    build, planted = PAIRS[name]
    original, port, inputs = build(blocks)
    for mistake, (place, change) in planted.items() if mistakes else [("none", (None, None))]:
        own = copy.deepcopy(port) if place else port
        if change:
            change(own.get_submodule(place))
        elif place:
            own.layer3[0].conv1.stride, own.layer3[0].conv2.stride = (2, 2), (1, 1)
        start = time.perf_counter()
        verdict = check_model(original, own, args=(inputs,))
        print(mistake, verdict, file=sys.stderr, flush=True)
        row = {
            "port": name,
            "mistake": mistake,
            "status": verdict.status,
            "seconds": round(time.perf_counter() - start, 1),
        }
        named = re.search(r"(?:which is|part in) (\S+)[^,]* in yours", verdict.title)
        yield row | (
            {"named": named and named[1], "placed": bool(named) and named[1] == place}
            if place
            else {"used": round(verdict.coverage.budget_used, 2)}
        )


def cost():
    """In seconds of one processor, so that a busy machine does not change the ratio."""
    original, port, inputs = llama(None)
    steps = []
    for _ in range(3):
        start = time.process_time()
        original(inputs, labels=inputs).loss.backward()
        steps.append(time.process_time() - start)
        original.zero_grad()
    for name, other in (("its promises", ()), ("a port", (port,))):
        with added_peak("cpu") as added:
            start = time.process_time()
            print(check_model(original, *other, args=(inputs,)))
        ratio = (time.process_time() - start) / min(steps)
        print(f"{name}: {ratio:.0f} steps of {min(steps):.2f} s; {added() / 1e9:.1f} GB more")
        print(f"  the whole process peaked at {peak_memory() * 1024 / 1e9:.1f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["correct", "mistakes", "cost"])
    parser.add_argument("--only", nargs="+", default=[""], help="words in the ports' names")
    options = parser.parse_args()
    if options.what == "cost":
        return cost()
    names, has_mistakes = [name for name in PAIRS if any(map(name.count, options.only))], options.what == "mistakes"
    rows = [row for name in names for row in rows_for(name, 6 if has_mistakes else None, mistakes=has_mistakes)]
    return show({"Ports": pd.DataFrame(rows)}, as_json=False)


if __name__ == "__main__":
    main()
