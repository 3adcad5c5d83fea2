"""Fine-tune T5's encoder for entity recognition on CoNLL-2003, with the Hugging Face Trainer and PEAT."""

import argparse
from collections.abc import Sequence
from typing import Any

from peat_lightning.recipes import ner, options
from transformers import Trainer


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    return ner.parse(options.parser(__doc__, model="google-t5/t5-small", epochs=2, batch_size=16, lr=1e-3), argv)


def first_block(args: argparse.Namespace) -> str:
    return "block.0"


def main(argv: Sequence[str] | None = None, more_callbacks: Sequence[Any] = ()) -> None:
    args = parse(argv)
    callbacks = [*options.callbacks(args, first_block(args)), ner.SaveAfterEvaluation(), *more_callbacks]
    trainer = Trainer(**ner.trainer_arguments(args, read_last_sub_token=False), callbacks=callbacks)
    trainer.train(resume_from_checkpoint=args.checkpoint)
    ner.report(args.out, trainer)


if __name__ == "__main__":
    options.run(main)
