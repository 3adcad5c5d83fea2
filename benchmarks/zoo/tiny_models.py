"""Any model class of transformers, built tiny from its own default configuration."""

import contextlib
import re

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

VOCABULARY, MOST_ELEMENTS = 128, 3e6
KINDS = {
    "causal": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "encoder-decoder": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
_SIZES = {
    r"(\w+_)?vocab_size\w*": VOCABULARY,
    r"hidden_size|d_model|n_embd|dim|emb_dim": 32,
    r"(input_|output_)?embedding_size|word_embed_proj_dim|lru_width": 32,
    r"(\w+_)?intermediate_size|d_ff|d_inner|n_inner|(\w+_)?ffn_(dim|hidden_size)|hidden_dim|dff": 32,
    r"(num_(hidden_|decoder_|encoder_)?|n_|encoder_|decoder_)layers?": 4,
    r"(num_attention_|num_|n_|(en|de)coder_attention_|num_key_value_)heads?|n_kv_heads": 2,
    r"head_dim|d_kv|d_head|v_head_dim|kv_lora_rank|q_lora_rank": 16,
    r"(mamba_)?d_state|state_size|linear_(key|value)_head_dim": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"(num_local_|num_|n_routed_|moe_num_)experts|linear_num_(key|value)_heads": 4,
    r"num_experts_per_tok\w*|moe_k|moe_topk": 2,
    r"n_groups?|topk_group|first_k_dense_replace|mamba_n_groups": 1,
    r"sliding_window|attention_chunk_size|attention_window_size|window_size|(mamba_)?chunk_size": 16,
}


def classes():
    return {name: kind for kind, table in KINDS.items() for name in table.values() if isinstance(name, str)}


def _small(name, value):
    if name.endswith("token_id") and isinstance(value, int):
        return min(value, 2) if value >= VOCABULARY else value
    wanted = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
    return wanted if wanted and type(value) is int and value > 0 else value


def build(name, **changes):
    """Raises if these sizes do not fit the class."""
    kind = getattr(transformers, name)
    usual = kind.config_class()
    if usual.sub_configs and usual.get_text_config() is not usual:
        raise ValueError("it has several configurations")
    settings = {key: own for key, value in vars(usual).items() if (own := _small(key, value)) is not value}
    settings |= {"is_decoder": True} if classes().get(name) == "causal" and "is_decoder" in vars(usual) else {}
    settings |= {"decoder_start_token_id": 0} if classes().get(name) == "encoder-decoder" else {}
    settings |= {"mamba_headdim": 16, "n_mamba_heads": 4} if name.startswith("Zamba2") else {}
    if layers := getattr(usual, "layer_types", None):  # one of each kind
        with contextlib.suppress(Exception):
            types = ([*dict.fromkeys(layers)] * 4)[:4]
            return _built(kind, kind.config_class(**settings | {"layer_types": types} | changes))
    return _built(kind, kind.config_class(**settings | changes))


def _built(kind, config):
    with torch.device("meta"):
        if sum(own.numel() for own in kind(config).parameters()) > MOST_ELEMENTS:
            raise ValueError("it is still large")
    torch.manual_seed(0)
    model = kind(config).eval()
    with torch.no_grad():
        model(**batch_for(model))
    return model


def batch_for(model, length=24):
    ids = torch.randint(5, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(1))
    has_decoder = getattr(model.config, "is_encoder_decoder", False) and "ForCausalLM" not in type(model).__name__
    return {"input_ids": ids} | ({"decoder_input_ids": ids.flip(1)[:, :12]} if has_decoder else {})
