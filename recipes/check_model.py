"""Check a Hugging Face language model against Liger, torch.compile or sdpa, on one batch of text."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from peat_lightning.recipes import options

from peat_lightning import check_model, write_report

TEXT = "A kernel that is slightly wrong passes its unit test, and costs a training run some weeks later. "
EXIT_CODES = {"pass": 0, "imprecise": 1, "fail": 1, "inconclusive": 3}


def use_liger(model: Any) -> None:
    from transformers.integrations.liger import apply_liger_kernel

    apply_liger_kernel(model, None)


def use_sdpa(model: Any) -> None:
    model.set_attn_implementation("sdpa")


CHANGES: dict[str, Any] = {"liger": use_liger, "compile": torch.compile, "sdpa": use_sdpa}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a hub id or a folder, such as HuggingFaceTB/SmolLM2-135M")
    add("change", choices=CHANGES)
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--text", type=Path, help="a UTF-8 file to take the batch from")
    add("--tokens", type=options.positive, default=128, help="default: %(default)s")
    add("--allow", nargs="+", default=[], help="waivers, such as tf32")
    add("--report", type=Path, help="write an HTML report here")
    args = parser.parse_args(argv)
    if args.change == "liger" and args.device == "cpu":
        parser.error("Liger's kernels need a GPU; pass --device cuda")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    try:
        text = args.text.read_text("utf-8-sig") if args.text else TEXT * args.tokens
        is_seq2seq = transformers.AutoConfig.from_pretrained(args.model).is_encoder_decoder
        kind = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
        model = kind.from_pretrained(args.model, dtype=args.dtype, attn_implementation="eager")
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    except OSError as error:
        raise ValueError(" ".join(str(error).split())[:300]) from error
    ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=args.tokens)["input_ids"]
    batch = {"input_ids": ids, "labels": ids}
    verdict = check_model(model.train(), CHANGES[args.change], kwargs=batch, allow=args.allow, device=args.device)
    print(verdict)
    if args.report:
        print(f"Report: {write_report(verdict, args.report)}")
    sys.exit(EXIT_CODES[verdict.status])


if __name__ == "__main__":
    options.run(main)
