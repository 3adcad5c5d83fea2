"""`check_model` on pretrained models and real batches: correct changes, planted bugs, and what a check costs."""

import argparse
import os
import statistics
import sys
from pathlib import Path

import pandas as pd
import torch

from memory import peak_memory
from peat_lightning import check_model
from tables import show
from timing import now, seconds

MODELS = ("SmolLM2", "T5-small", "ResNet-18")


def words(data, count):
    return " ".join(
        [line.split()[0] for line in (data / "conll2003/valid.txt").read_text().splitlines()[1:] if line][:count]
    )


def load(name, options, dtype):
    """The model in training mode, and the batch as `check_model`'s keywords."""
    import transformers

    if name == "ResNet-18":
        from peat_lightning.recipes import cnns, data

        images = data.load_splits(str(options.data / "cifar10"), seed=0)[1].with_format("torch")[:16]["img"]
        model = cnns.build("resnet18", 10, "timm/resnet18.a1_in1k").to(options.device, dtype)
        return model, {"args": [(images / 64 - 2).to(options.device, dtype)]}
    kind, source = transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M"
    if name == "T5-small":
        kind, source = transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small"
    model = kind.from_pretrained(source, dtype=dtype, attn_implementation="eager").to(options.device).train()
    if options.blocks and name == "SmolLM2":
        model.model.layers, model.config.num_hidden_layers = model.model.layers[: options.blocks], options.blocks
    ids = transformers.AutoTokenizer.from_pretrained(source)(words(options.data, 200), return_tensors="pt")["input_ids"]
    ids = ids[:, : options.tokens].to(options.device)
    return model, {"kwargs": {"input_ids": ids, "labels": ids}}


def row_for(model, change, batch, /, **columns):
    start = now()
    verdict = check_model(model, change, **batch)
    print(columns, verdict, file=sys.stderr, flush=True)
    blamed = dict.fromkeys(finding.layer for finding in verdict.findings if finding.severity != "note")
    found = {
        "status": verdict.status,
        "changed": verdict.coverage.layers,
        "used": f"{verdict.coverage.budget_used:.0%}",
    }
    return columns | found | {"blamed": list(blamed), "seconds": round(now() - start)}


def correct(options, dtype):
    from zoo import model_changes as zoo

    changes = {"sdpa": zoo.sdpa, "fused norms": zoo.fused_norms, "torch.compile": torch.compile}
    for name in options.models:
        model, batch = load(name, options, dtype)
        for label in options.changes:
            if (name, label) != ("ResNet-18", "sdpa"):
                yield row_for(model, changes[label], batch, model=name, change=label)


def bugs(options, dtype):
    from zoo.model_changes import BUGS, planted

    model, batch = load("SmolLM2", options, dtype)
    for name in BUGS:
        module, change = planted(name, model)
        row = row_for(model, change, batch, bug=name)
        yield row | {"rightly": row["blamed"] == [module]}


def liger(options, dtype):
    from zoo import model_changes as zoo

    model, batch = load("SmolLM2", options, dtype)
    yield row_for(model, zoo.liger, batch, change="Liger")


def cost(options, dtype):
    """Run it alone, since a process has one peak."""
    from zoo import model_changes as zoo

    model, batch = load("SmolLM2", options, dtype)

    def step():
        model.zero_grad()
        model(**batch["kwargs"]).loss.backward()

    before, plain_peak = [seconds(step) for _ in range(4)][1:], peak_memory()
    model.zero_grad()
    row = row_for(model, getattr(zoo, options.change), batch, blocks=len(model.model.layers))
    plain = statistics.median([*before, *(seconds(step) for _ in range(3))])
    memory = {"peak GB": round(peak_memory() * 1024 / 1e9, 2), "plain peaks": round(peak_memory() / plain_peak, 2)}
    yield row | {"plain steps": round(row["seconds"] / plain)} | memory


def main():
    parts = {part.__name__: part for part in (correct, bugs, liger, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data", type=Path, default=os.environ.get("PEAT_DATA"), help="holds cifar10/ and conll2003/")
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--changes", nargs="+", default=["sdpa", "fused norms", "torch.compile"])
    parser.add_argument("--change", choices=["everything", "sdpa"], default="everything", help="for cost")
    parser.add_argument("--blocks", type=int, help="only SmolLM2's first so many")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    rows = [{"dtype": d} | row for d in options.dtype for row in parts[options.part](options, getattr(torch, d))]
    show({options.part: pd.DataFrame(rows).astype({"blamed": str})}, as_json=options.json)


if __name__ == "__main__":
    main()
