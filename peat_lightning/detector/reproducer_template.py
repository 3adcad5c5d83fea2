"""One call on which a kernel went wrong. It needs torch, safetensors and the kernel: run it with pytest.

The tensors lie beside this file, with the FP64 answer and each element's rounding budget.
Set PEAT_KERNEL to `module:function` or `file.py:function` if the kernel has moved.
"""

import os
import runpy
import sys
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

CASE: dict[str, Any] = {}
#: A race need not show in every call.
CALLS = 3


def load_kernel() -> Any:
    source, _, name = os.environ.get("PEAT_KERNEL", CASE["kernel"]).rpartition(":")
    sys.path.append(str(Path(source).parent if source.endswith(".py") else Path.cwd()))
    first, *rest = name.split(".")
    names = runpy.run_path(source) if source.endswith(".py") else vars(import_module(source))
    return reduce(getattr, rest, names[first])


def strided(values: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    size = 1 + sum((length - 1) * stride for length, stride in zip(values.shape, strides, strict=True))
    tensor = values.new_zeros(max(size, values.numel()), device=CASE["device"]).as_strided(values.shape, strides)
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)
    tensor[once] = values[once].to(CASE["device"])
    return tensor


def run(kernel: Any, stored: dict[str, torch.Tensor]) -> dict[str, Any]:
    inputs = {name: strided(stored[name], strides) for name, strides in CASE["strides"].items()}
    leaves = [inputs[name].requires_grad_() for name in CASE["gradients"].values()]
    arguments = {name: inputs.get(name, value) for name, value in CASE["arguments"].items()}
    keywords = {name: arguments.pop(name) for name in CASE["keywords"]}
    output = kernel(*arguments.values(), **keywords)
    assert output.dim() == 0 or output.dtype in {tensor.dtype for tensor in inputs.values()}, f"O is {output.dtype}"
    results = {"O": output.detach().clone()}
    if leaves:
        gradients = torch.autograd.grad(output, leaves, inputs["grad_output"].to(output.dtype))
        results |= dict(zip(CASE["gradients"], gradients, strict=True))
    for name in inputs.keys() - set(CASE["may_change"]):
        assert torch.equal(inputs[name].cpu(), stored[name]), f"{name} was changed in place"
    return results | {name: tensor for name, tensor in inputs.items() if f"expected.{name}" in stored}


def test_kernel() -> None:
    kernel, stored = load_kernel(), load_file(Path(__file__).with_suffix(".safetensors"))
    for _ in range(CALLS):
        for name, result in run(kernel, stored).items():
            expected = stored[f"expected.{name}"]
            assert result.shape == expected.shape, f"{name} has the wrong shape"
            error = result.detach().cpu().double() - expected
            used = (error.abs() / stored[f"budget.{name}"]).max().item()
            assert used <= 1, f"{name} is off by {used:.3g} times the rounding budget"
            if name in CASE["bias_limits"]:
                units = error.take(stored["bias.indices"]) / stored["bias.unit"]
                signs = expected.take(stored["bias.indices"]).sign()
                lean = max(units.mean().abs().item(), (units * signs).mean().abs().item())
                assert lean <= CASE["bias_limits"][name], f"{name} leans by {lean:.2f} units of roundoff"
