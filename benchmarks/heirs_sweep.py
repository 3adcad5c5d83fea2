"""`check_training(trainer)` on each trainer of TRL that needs no server, and on sentence-transformers'.

Each verdict is held against a plain measurement with none of our code: the gradient of one step with and without
accumulation, on the same eight rows. That is the first step, or the one that the verdict names.
"""

import argparse
import contextlib
import sys
import time

import pandas as pd
import torch
import transformers

from peat_lightning import check_training
from tables import show
from zoo.heirs import HEIRS


def gradient_of(build, batch, accumulate, steps):
    class Reading(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            read.clear()
            read.extend(
                parameter.grad.flatten().clone()
                for parameter in trainer.model.parameters()
                if parameter.grad is not None
            )

    settings = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulate}
    trainer, read = build(max_steps=steps, max_grad_norm=0, save_strategy="no", **settings), []
    for module in trainer.model.modules():
        vars(module).update({"p": 0.0} if isinstance(module, torch.nn.Dropout) else {})
    trainer.add_callback(Reading())
    trainer.train()
    return torch.cat(read)


def row_for(name, build):
    trainer, start = build(), time.perf_counter()
    verdict = check_training(trainer)
    row = {"trainer": name, "status": verdict.status, "seconds": round(time.perf_counter() - start, 1)}
    print(verdict)
    split, whole = (
        gradient_of(build, *own, steps=1 if verdict else verdict.findings[0].step + 1) for own in ((2, 4), (8, 1))
    )
    row |= {
        "plainly: factor": f"{split @ whole / (whole @ whole):.3f}",
        "ratio of norms": f"{split.norm() / whole.norm():.3f}",
        "off by": f"{(split - whole).norm() / whole.norm():.1e}",
    }
    return row | {"kind": "" if verdict else verdict.findings[0].kind}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="words in the trainers' names")
    only = parser.parse_args().only
    with contextlib.redirect_stdout(sys.stderr):
        rows = [row_for(name, build) for name, build in HEIRS.items() if any(map(name.count, only))]
    show({"Trainers that build on Hugging Face's": pd.DataFrame(rows)}, as_json=False)


if __name__ == "__main__":
    main()
