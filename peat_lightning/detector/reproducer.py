"""The worst call as one safetensors file and one pytest file, to attach to a bug report."""

import inspect
import pprint
import sys
from importlib.resources import files
from itertools import count
from pathlib import Path

from safetensors.torch import save_file

from peat_lightning.detector.examination import case_for
from peat_lightning.detector.measure import bias_threshold, bias_witnesses, held_to_own_standard
from peat_lightning.detector.options import Options
from peat_lightning.detector.reference import reference_for
from peat_lightning.detector.trial import Kernel, run_kernel
from peat_lightning.detector.verdict import Finding
from peat_lightning.messages import PeatError
from peat_lightning.names import slug
from peat_lightning.recording.sample import Sample

_MARK = "# Written by peat-lightning."


def write_reproducer(
    kernel: Kernel, sample: Sample, finding: Finding, options: Options, folder: Path, source: str | None
) -> Path:
    source = source or _source_of(kernel)
    case = case_for(sample, options, finding.variation)
    reference, call = reference_for(case, options), case.call
    inputs = call.tensors | ({} if case.grad_output is None else {"grad_output": case.grad_output})
    tensors = dict(inputs)
    results = run_kernel(kernel, case, reference).results
    for name, expected in reference.results.items():
        budget = reference.budgets[name]
        if name in results:
            budget = held_to_own_standard(results[name].to(expected) - expected, expected, budget, reference.rounding)
        tensors |= {f"expected.{name}": expected, f"budget.{name}": budget.limit}
    for name, (expected, limit) in reference.state.items():
        tensors |= {f"expected.{name}": expected, f"budget.{name}": limit} if name == finding.output else {}
    bias = {}
    if finding.kind == "bias" and finding.output:
        budget = reference.budgets[finding.output]
        picks, unit = bias_witnesses(reference.results[finding.output], budget, reference.rounding)
        tensors |= {"bias.indices": picks, "bias.unit": unit}
        bias[finding.output] = bias_threshold(budget)
    description = {
        "finding": f"{finding.kind} in {finding.layer}, {finding.variation}: {finding.message}",
        "kernel": source,
        "device": options.device.type,
        "arguments": {name: None if name in call.tensors else call[name] for name in call.op.arguments},
        "keywords": call.op.keyword_only,
        "strides": {name: tensor.stride() for name, tensor in inputs.items()},
        "gradients": {} if case.grad_output is None else {o.gradient: o.argument for o in call.differentiable},
        "may_change": list(inputs) if "mutation" in options.allow else list(reference.state),
        "bias_limits": bias,
    }
    test = _free_name(folder, slug(call.op.name).replace(".", "_").replace("-", "_"))
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}, test.with_suffix(".safetensors")
    )
    template = files(__package__).joinpath("reproducer_template.py").read_text("utf-8")
    literal = pprint.pformat(description, width=110, sort_dicts=False)  # users' text enters only as a literal
    test.write_text(f"{_MARK}\n" + template.replace("CASE: dict[str, Any] = {}", f"CASE = {literal}"), "utf-8")
    return test


def _free_name(folder: Path, op: str) -> Path:
    """An earlier reproducer is replaced. A file of the user's is not."""
    names = (folder / f"test_{op}{f'_{index}' if index > 1 else ''}.py" for index in count(1))
    return next(path for path in names if not path.exists() or path.read_bytes().startswith(_MARK.encode()))


def _source_of(kernel: Kernel) -> str:
    name, module = getattr(kernel, "__qualname__", "<"), sys.modules.get(getattr(kernel, "__module__", ""))
    if "<" in name or module is None:
        raise PeatError(
            "the kernel cannot be imported by its name; pass kernel='module:function' or 'file.py:function'"
        )
    if "." in module.__name__ or not hasattr(module, "__file__"):
        return f"{module.__name__}:{name}"
    return f"{inspect.getfile(module)}:{name}"
