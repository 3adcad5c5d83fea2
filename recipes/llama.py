"""Fine-tune Llama or Phi for entity recognition on CoNLL-2003, with the Hugging Face Trainer and PEAT."""

import argparse
from collections.abc import Sequence
from typing import Any

from peat_lightning.recipes import ner, options
from transformers import Trainer


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    return ner.parse(options.parser(__doc__, model="meta-llama/Llama-3.2-1B", epochs=1, batch_size=8, lr=3e-4), argv)


def first_block(args: argparse.Namespace) -> str:
    return "layers.0"


def main(argv: Sequence[str] | None = None, more_callbacks: Sequence[Any] = ()) -> None:
    args = parse(argv)
    callbacks = [*options.callbacks(args, first_block(args)), ner.SaveAfterEvaluation(), *more_callbacks]
    trainer = Trainer(**ner.trainer_arguments(args, read_last_sub_token=True), callbacks=callbacks)
    trainer.train(resume_from_checkpoint=args.checkpoint)
    ner.report(args.out, trainer)


if __name__ == "__main__":
    options.run(main)
