"""`check_model` with no twin, on each language model of transformers that can be built tiny.

Each broken promise is then measured plainly, with none of our code, as a share of the output's norm.
`--release 5.9.0` installs that release in a temporary folder, and sweeps it instead.
"""

import argparse
import sys
import time
import warnings

import pandas as pd
import torch
import torch.nn.functional as F

from releases import again_with
from tables import show


def plainly(model, batch, promise):
    def logits(**changes):
        return model(**batch | {"use_cache": False} | changes).logits.double()

    def share(first, second):
        return float((first - second).norm() / second.norm())

    name = "decoder_input_ids" if "decoder_input_ids" in batch else "input_ids"
    ids, source = batch[name], batch["input_ids"]
    if promise == "independence":
        other = logits(input_ids=torch.stack([source[0], source[1].flip(0)]))[:1]
        return max(share(own, logits()[:1]) for own in (other, logits(**{key: own[:1] for key, own in batch.items()})))
    if promise == "causality":
        others = (torch.cat([ids[:, :7], ids[:, 7:].flip(0)], 1), ids[:, :7])
        return max(share(logits(**{name: own})[:, :7], logits()[:, :7]) for own in others)
    if promise == "padding":
        found = []
        for rows, pads in ((rows, pads) for rows in (1, 2) for pads in (slice(3), slice(-3, None))):
            (mask := torch.ones_like(source))[:, pads] = 0
            inputs = (
                {key: own[:rows] for key, own in (batch | {"input_ids": tokens, "attention_mask": mask}).items()}
                for tokens in (source, source.where(mask > 0, source.flip(0)))
            )
            found.append(
                share(*(logits(**own) if name != "input_ids" else logits(**own)[mask[:rows] > 0] for own in inputs))
            )
        return max(found)
    if promise == "cache":
        options = {
            "do_sample": False,
            "num_beams": 1,
            "output_logits": True,
            "return_dict_in_generate": True,
            "use_cache": True,
        }
        made = model.generate(**batch, max_new_tokens=4, min_new_tokens=4, **options)
        found = share(torch.stack(made.logits, 1).double(), logits(**{name: made.sequences})[:, -5:-1])
        if found > 1e-6:
            return found
        first = model(**batch | {name: ids[:, :3]}, use_cache=True)
        cache = {
            key: first[key] for key in ("cache", "past_key_values", "cache_params", "state", "mems") if key in first
        }
        return share(logits(**{name: ids[:, 3:]}, use_cache=True, **cache), logits()[:, 3:])
    if promise == "loss":
        returned, shift = (
            model(input_ids=source, labels=ids),
            int(name == "input_ids" and "Masked" not in type(model).__name__),
        )
        wanted = F.cross_entropy(returned.logits[:, : ids.shape[1] - shift].flatten(0, 1), ids[:, shift:].flatten())
        return share(returned.loss, wanted)
    gradients = []
    for switch in (model.gradient_checkpointing_disable, model.gradient_checkpointing_enable):
        switch()
        torch.manual_seed(0)
        model.train().zero_grad()
        with torch.enable_grad():
            logits(use_cache=False).square().sum().backward()
        gradients.append(
            torch.cat([(own * 0 if own.grad is None else own.grad).flatten() for own in model.parameters()])
        )
    model.eval()
    return share(*gradients)


def row_for(name, dtype):
    from peat_lightning import check_model
    from zoo.tiny_models import batch_for, build

    try:
        model = build(name)
    except Exception:
        return None
    start, batch = time.perf_counter(), batch_for(model)
    try:
        verdict = check_model(model.to(dtype), kwargs=batch)
    except Exception as error:
        return {"model": name, "status": f"raised {error!r:.100}"}
    print(verdict, file=sys.stderr, flush=True)
    row = {"model": name, "status": verdict.status, "tried": verdict.coverage.judged}
    row |= {"used": round(verdict.coverage.budget_used, 2), "seconds": round(time.perf_counter() - start, 1)}
    broken = []
    for finding in (own for own in verdict.findings if own.severity == "fail"):
        try:
            with torch.no_grad():
                broken.append(f"{finding.kind} {plainly(model.float(), batch, finding.kind):.0e}")
        except Exception:
            broken.append(f"{finding.kind} ?")
    return row | {"broken, and plainly by": ", ".join(broken)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="words in the classes' names")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--release")
    parser.add_argument("--old", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.release:
        again_with(
            f"transformers=={options.release}", __file__, "--old", "--dtype", options.dtype, "--only", *options.only
        )
    if options.old:  # an old release would import these, and today's do not fit it
        sys.modules.update(datasets=None, peft=None, kernels=None)
    import transformers

    from zoo.tiny_models import classes

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    names = [name for name in classes() if any(map(name.count, options.only))]
    rows = pd.DataFrame(filter(None, (row_for(name, getattr(torch, options.dtype)) for name in names)))
    show({f"transformers {transformers.__version__}": rows}, as_json=False)
    print(f"{len(rows)} of {len(names)} could be built: {rows['status'].value_counts().to_dict()}")


if __name__ == "__main__":
    main()
