"""What a `Guard` costs a clean run of the ResNet and T5 recipes, and what it says of pretrained T5-small in FP16.

The time inside the guard's own code is held against the rest of the same run. Its hooks and its replays count.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import torch
import transformers
from peat_lightning.recipes import resnet, t5

from peat_lightning import Guard, attach
from peat_lightning.runtime.guard.passes import Passes
from peat_lightning.runtime.guard.session import GuardSession
from tables import show
from timing import now

EPOCHS = 4
RECIPES = {"ResNet-18": (resnet, "cifar10"), "T5-small": (t5, "conll2003")}


class Clock:
    def __init__(self):
        self.inside, self.depth, self.ticks = 0.0, 0, []

    def timed(self, function):
        def run(*args, **kwargs):
            start, self.depth = now(), self.depth + 1
            try:
                return function(*args, **kwargs)
            finally:
                self.depth -= 1
                self.inside += 0 if self.depth else now() - start
                self.ticks += [start] if function.__name__ == "end_step" else []

        return run


def cost(name, options):
    (recipe, data), clock, folder = RECIPES[name], Clock(), Path(tempfile.mkdtemp())
    guard, watching = Guard(folder / "guard"), Passes.watching

    @contextlib.contextmanager
    def timed_watching(passes):
        clock.timed((context := watching(passes)).__enter__)()
        yield
        clock.timed(context.__exit__)(None, None, None)

    own = [(GuardSession, name) for name in ("_entered", "_check", "_settle", "end_step")] + [(Passes, "_note_output")]
    flags = ["--data", str(options.data / data), "--out", str(folder / "run"), "--epochs", str(EPOCHS)]
    with contextlib.ExitStack() as inside:
        for owner, method in own:
            inside.enter_context(patch.object(owner, method, clock.timed(getattr(owner, method))))
        inside.enter_context(patch.object(Passes, "watching", timed_watching))
        inside.enter_context(patch("peat_lightning.recipes.options.callbacks", lambda *_, **__: [guard]))
        inside.enter_context(contextlib.redirect_stdout(sys.stderr))
        recipe.main([*flags, "--limit", str(options.steps * recipe.parse(flags).batch_size // EPOCHS)])
    counts, total = guard.counts, clock.ticks[-1] - clock.ticks[0]
    row = {"recipe": name, "steps": counts.steps, "trips": counts.trips, "incidents": len(guard.incidents)}
    return row | {
        "replayed (target 1%)": f"{counts.replayed / counts.steps:.2%}",
        "time (target 1.02x)": f"{total / (total - clock.inside):.3f}x",
    }


def overflow_in_t5(name, loss_scale):
    """T5-small's activations reach half of FP16's range. Its gradients leave it under a fixed loss scale."""
    model, guard = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).train(), Guard(tempfile.mkdtemp())
    tokenizer, optimizer = transformers.AutoTokenizer.from_pretrained(name), torch.optim.SGD(model.parameters())
    batch = tokenizer(
        ["translate English to German: The house is old."], text_target=["Es regnet."], return_tensors="pt"
    )

    def micro_batch(batch):
        with torch.autocast("cpu", torch.float16):
            loss = model(**batch).loss
        (loss * loss_scale).backward()

    with attach(model, guard, optimizer=optimizer) as run:
        run.call(micro_batch, batch)
        optimizer.step()
    return guard.incidents[["action", "message"]].assign(model=name, loss_scale=loss_scale)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("PEAT_DATA"), help="holds cifar10/ and conll2003/")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--parts", nargs="+", choices=[*RECIPES, "overflow"], default=[*RECIPES, "overflow"])
    options = parser.parse_args()
    rows = [cost(name, options) for name in RECIPES if name in options.parts]
    tables = {"A clean run": pd.DataFrame(rows)} if rows else {}
    if "overflow" in options.parts:
        runs = (("google-t5/t5-small", 2**16), ("google/flan-t5-small", 1))
        tables["In FP16"] = pd.concat([overflow_in_t5(*own) for own in runs])
    show(tables, as_json=False)


if __name__ == "__main__":
    main()
