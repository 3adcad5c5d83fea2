"""Tiny data sets and models on disk, laid out as the hub's are."""

import numpy as np
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["Anna", "Paris", "sees", "the", "big", "city"]
TAGS = {"Anna": "B-PER", "Paris": "B-LOC"}
_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 32,
}
CONFIGS = {
    "t5": lambda: transformers.T5Config(
        decoder_start_token_id=0, d_model=16, d_kv=4, d_ff=24, num_layers=2, num_heads=4, vocab_size=32
    ),
    "llama": lambda: transformers.LlamaConfig(**_SIZES, num_key_value_heads=2),
    "phi": lambda: transformers.PhiConfig(**_SIZES),
}


def sentences(count=24):
    random = np.random.default_rng(0)
    rows = [[str(word) for word in random.choice(WORDS, random.integers(3, 7))] for _ in range(count)]
    return [(words, [TAGS.get(word, "O") for word in words]) for words in rows]


def write_conll(path):
    path.write_text("\n".join("".join(f"{w} {t}\n" for w, t in zip(*row, strict=True)) for row in sentences()))
    return path


def write_ner_tables(folder):
    import datasets

    names = ["O", "B-PER", "B-LOC"]
    features = datasets.Features(
        tokens=datasets.List(datasets.Value("string")), ner_tags=datasets.List(datasets.ClassLabel(names=names))
    )
    rows = [{"tokens": words, "ner_tags": [names.index(tag) for tag in tags]} for words, tags in sentences()]
    for split, count in (("train", 24), ("validation", 6), ("test", 3)):
        (folder / "conll2003" / split).mkdir(parents=True)
        datasets.Dataset.from_list(rows[:count], features).to_parquet(folder / "conll2003" / split / "0000.parquet")
    return folder


def write_images(folder, label="label", classes=3, training=8):
    import datasets

    random = np.random.default_rng(0)
    features = datasets.Features({"img": datasets.Image(), label: datasets.ClassLabel(num_classes=classes)})
    (folder / "plain_text").mkdir(parents=True)
    for split, count in (("train", training), ("test", 4)):
        images = [Image.fromarray(random.integers(0, 255, (32, 32, 3), dtype=np.uint8)) for _ in range(count)]
        table = datasets.Dataset.from_dict({"img": images, label: [i % classes for i in range(count)]}, features)
        table.to_parquet(folder / "plain_text" / f"{split}-00000-of-00001.parquet")
    return folder


def tokenizer():
    """Splits `Paris` in two, and has no pad token."""
    pieces = ["<unk>", "</s>", "Par", "##is", *(word for word in WORDS if word != "Paris")]
    backend = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>")


def write_model(folder, kind):
    transformers.set_seed(0)
    transformers.AutoModel.from_config(CONFIGS[kind]()).bfloat16().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
