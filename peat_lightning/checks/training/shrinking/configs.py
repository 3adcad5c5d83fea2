"""A Hugging Face configuration with few, narrow layers. Its vocabulary and its lengths stay, so the data still fits."""

import copy
import re
from typing import Any

MARK = "is_shrunk_by_peat"
_LAYERS = re.compile(r"(num_(hidden_|decoder_|encoder_)?|n_|encoder_|decoder_)layers?|depth")
_HEADS = re.compile(r"(num_attention_|num_|n_|(en|de)coder_attention_)heads?")
_SHARED_HEADS = re.compile(r"num_key_value_heads|(n|num)_kv_heads")
_WIDTHS = re.compile(r"hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|embedding_size|word_embed_proj_dim|lru_width")
_OF_A_HEAD = re.compile(r"(global_)?head_dim|d_kv|d_head|kv_channels|rotary_dim")
_MOST = {
    r"(\w+_)?intermediate_size(_mlp)?|d_ff|d_inner|n_inner|(\w+_)?ffn_(dim|hidden_size)|hidden_dim|dff": 128,
    r"(kv|q)_lora_rank": 32,
    r"(num_local_|num_|n_routed_|moe_num_)experts": 4,
    r"num_experts_per_tok\w*|moe_k|moe_topk": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
}
_HEAD_COUNT, _HEAD_SIZE, _LEAST_LAYERS, _MOST_LAYERS = 4, 16, 2, 8


def shrunk(config: Any) -> Any:
    _shrink(config := copy.deepcopy(config))
    setattr(config, MARK, True)
    return config


def _numbers(config: Any, pattern: str | re.Pattern[str]) -> dict[str, int]:
    items = vars(config).items()
    return {name: value for name, value in items if type(value) is int and value > 0 and re.fullmatch(pattern, name)}


def _shrink(config: Any) -> None:
    for part in (value for value in vars(config).values() if hasattr(value, "model_type")):
        _shrink(part)
    changes = _fewer_layers(config) | _narrower(config)
    for pattern, most in _MOST.items():
        changes |= {name: min(count, most) for name, count in _numbers(config, pattern).items()}
    vars(config).update(changes)


def _fewer_layers(config: Any) -> dict[str, Any]:
    """The first layers, until each kind has come once."""
    counts = _numbers(config, _LAYERS)
    lists = {
        name: value for name, value in vars(config).items() if type(value) is list and len(value) in counts.values()
    }
    lists = {name: items for name, items in lists.items() if re.search("layer|block|head|window|rope|attention", name)}
    firsts = (kinds.index(kind) + 1 for kinds in lists.values() for kind in kinds if isinstance(kind, str))
    depth = min(max(_LEAST_LAYERS, *firsts, 0), _MOST_LAYERS)
    return {name: min(count, depth) for name, count in counts.items()} | {
        name: items[:depth] for name, items in lists.items()
    }


def _narrower(config: Any) -> dict[str, int]:
    heads, widths = _numbers(config, _HEADS), _numbers(config, _WIDTHS)
    if not heads or not widths:
        return {}
    old_heads, old_width = max(heads.values()), max(widths.values())
    count = min(old_heads, _HEAD_COUNT)
    rope = vars(config).get("rope_parameters") or vars(config).get("rope_scaling") or {}
    # Such tables have an entry for each pair of a head's channels, and a state-space layer has heads of its own.
    keeps_heads = any(isinstance(value, list) for value in rope.values()) or _numbers(config, r"qk_rope_head_dim")
    size = old_width // old_heads if keeps_heads else min(old_width // old_heads, _HEAD_SIZE)
    if _numbers(config, r"(n_)?mamba\w*heads?|n_groups"):
        return {}
    changes = dict.fromkeys(heads, count) | {name: min(width, count * size) for name, width in widths.items()}
    shared = _numbers(config, _SHARED_HEADS)
    changes |= {name: count if heads == old_heads else min(heads, 2 - count % 2) for name, heads in shared.items()}
    of_a_head = {} if keeps_heads else _numbers(config, _OF_A_HEAD)
    return changes | {name: min(width, size) for name, width in of_a_head.items()}
