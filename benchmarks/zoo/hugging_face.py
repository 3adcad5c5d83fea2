"""Tiny models of transformers, each in a Trainer with data of its kind."""

import tempfile

import torch
import transformers

WORDS = 97
_SIZES = {
    32: ("hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim"),
    48: ("intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim", "ffn_hidden_size"),
    2: ("num_hidden_layers", "num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers", "n_layers"),
    4: (
        "num_attention_heads",
        "num_heads",
        "num_key_value_heads",
        "encoder_attention_heads",
        "decoder_attention_heads",
    ),
    8: ("head_dim", "d_kv", "rotary_dim"),
    WORDS: ("vocab_size",),
}


def tiny(name):
    kind = getattr(transformers, name)
    usual = kind.config_class()
    sizes = {
        key: size for size, keys in _SIZES.items() for key in keys if key in vars(usual) or key in usual.attribute_map
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    torch.manual_seed(0)
    return kind(kind.config_class(**sizes, **tokens, num_labels=3))


def samples(name, count=64):
    generator, rows = torch.Generator().manual_seed(0), []
    for index in range(count):
        tokens = [*torch.randint(3, WORDS, (4 + index * 7 % 13,), generator=generator).tolist(), 2]
        labels = [token % 3 for token in tokens] if "TokenClassification" in name else tokens
        rows.append({"input_ids": tokens, "labels": tokens[0] % 3 if "SequenceClassification" in name else labels})
    return rows


def padded(rows):
    def pad(lists, fill):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(own) for own in lists], True, fill)

    tokens, labels = ([row[key] for row in rows] for key in ("input_ids", "labels"))
    labels = pad(labels, -100) if isinstance(labels[0], list) else torch.tensor(labels)
    return {"input_ids": pad(tokens, 0), "attention_mask": pad(tokens, 0).ne(0).long(), "labels": labels}


def packing(with_mask):
    def packed(rows):
        batch = transformers.DataCollatorWithFlattening()(rows)
        return batch | ({"attention_mask": torch.ones_like(batch["input_ids"])} if with_mask else {})

    return packed


def trainer_of(name, collator=padded, folder=None, **settings):
    usual = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "learning_rate": 1e-3}
    usual |= {"report_to": [], "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(folder or tempfile.mkdtemp()), **usual | settings)
    return transformers.Trainer(tiny(name), arguments, collator, samples(name))
