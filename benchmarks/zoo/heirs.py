"""Tiny trainers of TRL and of sentence-transformers, each built as its own manual shows. Nothing is downloaded."""

import importlib
import random
import tempfile
from functools import partial

import datasets
import tokenizers
import torch
import transformers

from zoo.hugging_face import WORDS, tiny

_SPECIAL = ["<pad>", "<s>", "</s>"]
_TEMPLATE = "{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}</s>{% endif %}{% endfor %}"


def tokenizer():
    plain = tokenizers.ByteLevelBPETokenizer()._tokenizer
    texts = [f" w{index}" for index in range(WORDS)]
    plain.train_from_iterator(
        texts, tokenizers.trainers.BpeTrainer(vocab_size=WORDS, special_tokens=_SPECIAL, show_progress=False)
    )
    special = dict(zip(("pad_token", "bos_token", "eos_token"), _SPECIAL, strict=True))
    names = ["input_ids", "attention_mask"]
    return transformers.TokenizersBackend(
        tokenizer_object=plain, chat_template=_TEMPLATE, model_input_names=names, **special
    )


def rows(columns, count):
    draw = random.Random(0)

    def text():
        return "".join(f" w{draw.randrange(3, WORDS)}" for _ in range(draw.randrange(3, 12)))

    special = {
        "label": lambda: draw.random() < 0.5,
        "score": draw.random,
        "messages": lambda: [{"role": role, "content": text()} for role in ("user", "assistant")],
    }
    return datasets.Dataset.from_list(
        [{name: special.get(name, text)() for name in columns.split()} for _ in range(count)]
    )


def saved(name="LlamaForCausalLM", seed=0):
    """Some trainers load their reference model from where the model came from."""
    (model := tiny(name)).config.num_labels = 1
    torch.manual_seed(seed)
    type(model)(model.config).save_pretrained(folder := tempfile.mkdtemp())
    tokenizer().save_pretrained(folder)
    return folder


def _settings(**own):
    usual = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "learning_rate": 1e-3, "bf16": False}
    return usual | {"output_dir": tempfile.mkdtemp(), "report_to": [], "use_cpu": True, "disable_tqdm": True} | own


def _length(completions, **_):
    return [float(sum(map(ord, str(completion))) % 7) for completion in completions]


def of_trl(name, columns, *, package="trl", count=64, **settings):
    module, is_reward = importlib.import_module(package), name == "Reward"
    kind = transformers.LlamaForSequenceClassification if is_reward else transformers.LlamaForCausalLM
    parts = {"train_dataset": rows(columns, count), "processing_class": tokenizer()}
    if name in ("GRPO", "RLOO", "GMPO", "SDPO"):
        parts["reward_funcs"] = _length
    if name in ("Distillation", "GKD", "GOLD", "IWOPD"):
        parts["teacher_model"] = kind.from_pretrained(saved(seed=1))
    arguments = getattr(module, f"{name}Config")(**_settings(**settings))
    return getattr(module, f"{name}Trainer")(kind.from_pretrained(saved(kind.__name__)), args=arguments, **parts)


def of_sentence_transformers(loss, columns, *, count=64, **settings):
    import sentence_transformers as package
    from sentence_transformers.sentence_transformer import losses

    model = package.SentenceTransformer(saved("BertForMaskedLM"), device="cpu")
    arguments = package.SentenceTransformerTrainingArguments(**_settings(**settings))
    return package.SentenceTransformerTrainer(model, arguments, rows(columns, count), loss=getattr(losses, loss)(model))


def _experimental(name, columns, **settings):
    return partial(
        of_trl, name, columns, package=f"trl.experimental.{name.lower().replace('iwopd', 'iw_opd')}", **settings
    )


_PAIRS, _GROUPS = "prompt chosen rejected", {"num_generations": 2, "max_completion_length": 6}
HEIRS = {
    "SFT": partial(of_trl, "SFT", "text"),
    "SFT, packed": partial(of_trl, "SFT", "text", packing=True, max_length=24, count=256),
    "DPO": partial(of_trl, "DPO", _PAIRS),
    "DPO with sft": partial(of_trl, "DPO", _PAIRS, loss_type=["sigmoid", "sft"]),
    "KTO": partial(of_trl, "KTO", "prompt completion label"),
    "Reward": partial(of_trl, "Reward", "chosen rejected"),
    "GRPO": partial(of_trl, "GRPO", "prompt", **_GROUPS),
    "RLOO": partial(of_trl, "RLOO", "prompt", **_GROUPS),
    "Distillation": partial(of_trl, "Distillation", "prompt", max_completion_length=6),
    "CPO": _experimental("CPO", _PAIRS),
    "ORPO": _experimental("ORPO", _PAIRS),
    "GMPO": _experimental("GMPO", "prompt", **_GROUPS),
    "GKD": _experimental("GKD", "messages", lmbda=0.0),
    "GOLD": _experimental("GOLD", "messages", lmbda=0.0),
    "IWOPD": _experimental("IWOPD", "messages", max_completion_length=6),
    "SDFT": _experimental("SDFT", "prompt privileged_context", distillation_topk=8, **_GROUPS),
    "SDPO": _experimental("SDPO", "prompt", **_GROUPS),
    "SentenceTransformer, by cosine": partial(of_sentence_transformers, "CosineSimilarityLoss", "first second score"),
    "SentenceTransformer, in-batch negatives": partial(
        of_sentence_transformers, "MultipleNegativesRankingLoss", "anchor positive"
    ),
}
