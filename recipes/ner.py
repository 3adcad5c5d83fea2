"""What the T5 and Llama recipes share: entity data, its alignment with sub-tokens, the model, and the metrics."""

import argparse
import math
import random
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import transformers
from peat_lightning.recipes import data, options
from peat_lightning.recipes.conll import Sentence, read_conll, to_iob2
from seqscore.scoring import score_label_sequences

DEFAULT_DATA, DEFAULT_REVISION = "eriktks/conll2003", "refs/convert/parquet"
OPEN_MODEL = "HuggingFaceTB/SmolLM2-135M"
IGNORED = -100
_TABLE_SUFFIXES = {".parquet", ".arrow", ".json", ".jsonl"}


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    parser.add_argument("--from-scratch", action="store_true", help="take only the model's config and tokenizer")
    parser.add_argument("--max-length", type=options.positive, default=512, help="in sub-tokens (default: 512)")
    parser.add_argument("--deepspeed", metavar="JSON", help="a DeepSpeed configuration; start with torchrun, on GPUs")
    args = options.parse(parser, argv)
    if args.deepspeed and not Path(args.deepspeed).is_file():
        parser.error(f"--deepspeed {args.deepspeed!r} is no file; give the path of a DeepSpeed configuration")
    if args.deepspeed and not has_gpu():
        parser.error("the Hugging Face Trainer runs DeepSpeed only on GPUs, and here is none; leave out --deepspeed")
    return args


def has_gpu() -> bool:
    return torch.accelerator.is_available()


def load_sentences(source: str | None) -> tuple[list[Sentence], list[Sentence]]:
    """Training and validation sentences, from a CoNLL file, a folder of them, or anything that `datasets` loads."""
    path = Path(source or DEFAULT_DATA)
    if path.is_file():
        return _split(read_conll(path), path)
    if path.is_dir() and not any(file.suffix in _TABLE_SUFFIXES for file in path.rglob("*")):
        return _from_conll_folder(path)
    revision = DEFAULT_REVISION if path == Path(DEFAULT_DATA) and not path.exists() else None
    training, validation = data.load_splits(source or DEFAULT_DATA, seed=0, revision=revision)
    return _from_table(training), _from_table(validation)


def _from_conll_folder(folder: Path) -> tuple[list[Sentence], list[Sentence]]:
    files = [file for file in sorted(folder.iterdir()) if file.is_file() and not file.name.startswith(".")]
    files = [file for file in files if file.stem.upper() not in ("README", "LICENSE", "LICENCE")]

    def named(*words: str) -> Path | None:
        return next((file for word in words for file in files if word in file.name.lower()), None)

    training = files[0] if len(files) == 1 else named("train")
    if training is None:
        raise ValueError(f"--data {str(folder)!r} has no file with 'train' in its name; rename one, or give one file")
    files.remove(training)
    validation = named("valid", "dev", "testa", "test")
    return (read_conll(training), read_conll(validation)) if validation else _split(read_conll(training), training)


def _split(sentences: list[Sentence], path: Path) -> tuple[list[Sentence], list[Sentence]]:
    if len(sentences) < 2:
        raise ValueError(f"{path} has one sentence, too few to split; separate sentences with blank lines")
    random.Random(0).shuffle(sentences)
    held_out = max(len(sentences) // 10, 1)
    print(f"{path}: {held_out} of its {len(sentences)} sentences are held out for validation")
    return sentences[held_out:], sentences[:held_out]


def _from_table(split: Any) -> list[Sentence]:
    tokens, tags = data.column(split, ["tokens"]), data.column(split, ["ner_tags"])
    names = getattr(split.features[tags].feature, "names", None)
    rows = [(row[tokens], [names[tag] for tag in row[tags]] if names else row[tags]) for row in split if row[tokens]]
    if rows and not isinstance(rows[0][1][0], str):
        raise ValueError("--data has numbers in ner_tags with no names for them; store tags as text or as a ClassLabel")
    return [(words, to_iob2(labels)) for words, labels in rows]


def load_model(args: argparse.Namespace, labels: list[str]) -> tuple[Any, Any]:
    """In FP32, whatever the checkpoint's dtype, unless true bf16 is asked for."""
    dtype = torch.bfloat16 if args.precision == "bf16-true" else torch.float32
    auto = transformers.AutoModelForTokenClassification
    try:
        config = transformers.AutoConfig.from_pretrained(args.model, id2label=dict(enumerate(labels)), use_cache=False)
        config.dtype = dtype  # transformers 4 would build the body in the checkpoint's own
        config.label2id = {label: index for index, label in enumerate(labels)}
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="right")
        if args.from_scratch:
            model = auto.from_config(config, dtype=dtype)
        else:
            model = auto.from_pretrained(args.model, config=config, dtype=dtype, ignore_mismatched_sizes=True)
    except OSError as error:
        raise ValueError(explain_load_failure(args.model, error)) from error
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return model, tokenizer


def explain_load_failure(model: str, error: BaseException) -> str:
    cause: BaseException | None = error
    while cause:
        if (status := getattr(getattr(cause, "response", None), "status_code", None)) in (401, 403):
            return (
                f"the hub refused --model {model!r} with {status}: it is gated, private or misspelt. Accept its "
                f"licence at https://huggingface.co/{model} and run `hf auth login`, or use an open model: "
                f"--model {OPEN_MODEL}"
            )
        cause = cause.__cause__ or cause.__context__
    return f"--model {model!r} could not be loaded ({' '.join(str(error).split())[:300]}); give a hub id or a folder"


def encode(sentences: list[Sentence], tokenizer: Any, labels: list[str], *, last: bool, max_length: int) -> list[Any]:
    """Each word's tag goes on its first sub-token, or its last: a causal model has seen the whole word only there."""
    encoded, lost = [], 0
    for words, tags in sentences:
        example = tokenizer(" ".join(words), truncation=True, max_length=max_length, return_offsets_mapping=True)
        targets, offsets = [IGNORED] * len(example["input_ids"]), example["offset_mapping"]
        for word, tag, after in zip(words, tags, accumulate(len(word) + 1 for word in words), strict=True):
            start, stop = after - len(word) - 1, after - 1
            pieces = [index for index, (left, right) in enumerate(offsets) if left < stop and right > start]
            if pieces:
                targets[pieces[-1 if last else 0]] = labels.index(tag)
            lost += not pieces
        encoded.append(
            {"input_ids": example["input_ids"], "attention_mask": example["attention_mask"], "labels": targets}
        )
    if lost:
        print(f"{lost} words have no sub-token within --max-length {max_length}, and are left out")
    return encoded


def metrics(labels: list[str], prediction: Any) -> dict[str, float]:
    logits = prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions
    rows = list(zip(logits.argmax(-1), prediction.label_ids, strict=True))
    predicted = [[labels[index] for index in guess[truth != IGNORED]] for guess, truth in rows]
    expected = [[labels[index] for index in truth[truth != IGNORED]] for _, truth in rows]
    entities, tokens = score_label_sequences(predicted, expected, "BIO", repair="conlleval")
    return {"accuracy": tokens.accuracy, "f1": entities.f1}


def loss_for_each_label(outputs: Any, labels: torch.Tensor, num_items_in_batch: Any = None) -> torch.Tensor:
    """The model's own loss is a mean on each rank, so a label would count for more where a rank has few."""
    logits, labels = outputs.logits.flatten(0, 1).float(), labels.flatten()
    count = (labels != IGNORED).sum() if num_items_in_batch is None else num_items_in_batch
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum") / count


class SaveAfterEvaluation(transformers.TrainerCallback):
    """An evaluation draws a random number. So a checkpoint of an epoch's last step is written again after it."""

    def __init__(self) -> None:
        self._saved_at: int | None = None

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved_at = state.global_step

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save |= self._saved_at == state.global_step


def trainer_arguments(args: argparse.Namespace, *, read_last_sub_token: bool) -> dict[str, Any]:
    """Everything that `transformers.Trainer` needs but the callbacks."""
    training, validation = load_sentences(args.data)
    labels = sorted({tag for _, tags in (*training, *validation) for tag in tags})
    # These come before the model, so that ZeRO 3 partitions it as it is loaded.
    settings = transformers.TrainingArguments(
        output_dir=str(args.out),
        num_train_epochs=args.epochs,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
        learning_rate=args.lr,
        warmup_steps=math.ceil(args.epochs * math.ceil(len(training[: args.limit]) / args.batch_size) / 10),
        bf16=args.precision == "bf16-mixed",
        fp16=args.precision == "16-mixed",
        use_cpu=not has_gpu(),
        deepspeed=args.deepspeed,
        seed=args.seed,
        eval_strategy="epoch",
        save_strategy="steps" if args.save_every else "no",
        save_steps=args.save_every or 1,
        save_total_limit=1,
        logging_steps=5,
        logging_nan_inf_filter=False,
        report_to="tensorboard",
    )
    if settings.fp16 and settings.use_cpu:
        raise ValueError("--precision 16-mixed needs a GPU under the Hugging Face Trainer; use bf16-mixed")
    transformers.set_seed(args.seed)
    model, tokenizer = load_model(args, labels)
    prepare = partial(encode, tokenizer=tokenizer, labels=labels, last=read_last_sub_token, max_length=args.max_length)
    return {
        "model": model,
        "args": settings,
        "train_dataset": prepare(training[: args.limit]),
        "eval_dataset": prepare(validation[: args.limit]),
        "data_collator": transformers.DataCollatorForTokenClassification(tokenizer),
        "compute_loss_func": loss_for_each_label,
        "compute_metrics": partial(metrics, labels),
    }


def report(out: Path, trainer: Any) -> None:
    last = next(entry for entry in reversed(trainer.state.log_history) if "eval_loss" in entry)
    if trainer.is_world_process_zero():
        options.report(out, {name: last[f"eval_{name}"] for name in ("loss", "accuracy", "f1")})
