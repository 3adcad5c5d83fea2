"""`check_training(trainer)` with an accumulation of 4, on tiny models of the installed transformers.

Each verdict is held against a plain measurement with none of our code: how far one step of SGD moves the weights with
and without accumulation. `--release 4.45.2` installs that release in a temporary folder, and sweeps it instead.
"""

import argparse
import contextlib
import sys
import time

import pandas as pd
import torch

from releases import again_with
from tables import show

CAUSAL = "Llama Mistral Mixtral Qwen2 Qwen3 Gemma Gemma2 Phi Phi3 OPT GPTNeoX GPTJ Bloom Olmo2 Starcoder2 Cohere"
CLASSES = [
    *(f"{name}ForCausalLM" for name in CAUSAL.split()),
    "GPT2LMHeadModel",
    *(f"{name}ForConditionalGeneration" for name in ("T5", "MT5", "Bart")),
    *(f"{name}ForMaskedLM" for name in ("Bert", "Roberta", "DistilBert", "Electra")),
    *(f"{name}ForSequenceClassification" for name in ("Llama", "Qwen2", "GPT2", "Bert", "Roberta", "DistilBert")),
    *(f"{name}ForTokenClassification" for name in ("Llama", "Bert", "Electra")),
]


def moved_by(name, batch, accumulate):
    from zoo.hugging_face import trainer_of

    settings = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulate}
    trainer = trainer_of(
        name, optim="sgd", max_steps=1, max_grad_norm=0, learning_rate=1.0, save_strategy="no", **settings
    )
    trainer.train_dataset, trainer.model.train = (
        trainer.train_dataset[:8],
        lambda *_: torch.nn.Module.train(trainer.model, False),
    )
    before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
    trainer.train()
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach() - before


def row_for(name, **settings):
    from peat_lightning import check_training
    from zoo.hugging_face import trainer_of

    trainer, start = trainer_of(name, **settings), time.perf_counter()
    verdict = check_training(trainer)
    row = {"model": name, "status": verdict.status, "seconds": round(time.perf_counter() - start, 1)}
    return row | {"cause": "" if verdict else verdict.findings[0].message[:150]}


def confirmed(name):
    split, whole = moved_by(name, 2, 4), moved_by(name, 8, 1)
    return {
        "plainly: factor": f"{split @ whole / (whole @ whole):.3f}",
        "off by": f"{(split - whole).norm() / whole.norm():.1e}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="words in the classes' names")
    parser.add_argument("--release")
    parser.add_argument("--old", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.release:
        again_with(f"transformers=={options.release}", __file__, "--old", "--only", *options.only)
    if options.old:  # an old release would import these, and today's need a newer hub than it takes
        sys.modules.update(datasets=None, peft=None, kernels=None)
    import transformers

    from zoo.hugging_face import packing

    with contextlib.redirect_stdout(sys.stderr):
        rows = [row_for(name) | confirmed(name) for name in CLASSES if any(map(name.count, options.only))]
        packed = [
            {"attention_mask": own} | row_for(CLASSES[0], collator=packing(own))
            for own in (False, True)
            if not options.old
        ]
    tables = {f"transformers {transformers.__version__}": rows, "Packing": packed}
    show({title: pd.DataFrame(own) for title, own in tables.items() if own}, as_json=False)


if __name__ == "__main__":
    main()
