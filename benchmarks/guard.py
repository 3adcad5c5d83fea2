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

from peat_lightning import Guard, PeatError, attach
from peat_lightning.runtime.guard.passes import Passes
from peat_lightning.runtime.guard.session import GuardSession
from tables import show
from timing import now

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
    flags = ["--data", str(options.data / data), "--out", str(folder / "run"), "--epochs", "1"]
    with contextlib.ExitStack() as inside:
        for owner, method in own:
            inside.enter_context(patch.object(owner, method, clock.timed(getattr(owner, method))))
        inside.enter_context(patch.object(Passes, "watching", timed_watching))
        inside.enter_context(patch("peat_lightning.recipes.options.callbacks", lambda *_, **__: [guard]))
        inside.enter_context(contextlib.redirect_stdout(sys.stderr))
        recipe.main([*flags, "--limit", str(options.steps * recipe.parse(flags).batch_size)])
    counts, total = guard.counts, clock.ticks[-1] - clock.ticks[0]
    row = {"recipe": name, "steps": counts.steps, "trips": counts.trips, "incidents": len(guard.incidents)}
    return row | {
        "replayed (target 1%)": f"{counts.replayed / counts.steps:.2%}",
        "time (target 1.02x)": f"{total / (total - clock.inside):.3f}x",
    }


def overflow_in_t5():
    model, guard = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"), Guard(tempfile.mkdtemp())
    tokenizer, optimizer = (
        transformers.AutoTokenizer.from_pretrained("google-t5/t5-small"),
        torch.optim.SGD(model.parameters()),
    )
    batch = tokenizer(
        ["translate English to German: The house is wonderful."],
        text_target=["Das Haus ist wunderbar."],
        return_tensors="pt",
    )

    def micro_batch(batch):
        with torch.autocast("cpu", torch.float16):
            model(**batch).loss.backward()

    with contextlib.suppress(PeatError), attach(model.train(), guard, optimizer=optimizer) as run:
        for _ in range(5):
            run.call(micro_batch, batch)
            optimizer.step()
            optimizer.zero_grad()
    return guard.incidents[["step", "cause", "action", "message"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("PEAT_DATA"), help="holds cifar10/ and conll2003/")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--parts", nargs="+", choices=[*RECIPES, "overflow"], default=[*RECIPES, "overflow"])
    options = parser.parse_args()
    rows = [cost(name, options) for name in RECIPES if name in options.parts]
    tables = {"A clean run": pd.DataFrame(rows)} if rows else {}
    show(tables | ({"T5-small in FP16": overflow_in_t5()} if "overflow" in options.parts else {}), as_json=False)


if __name__ == "__main__":
    main()
