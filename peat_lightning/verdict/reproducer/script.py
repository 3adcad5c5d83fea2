"""Writes one failing call as Python. Small tensors become literals, and the rest lie in a file beside it."""

import keyword
import math
import re
import textwrap
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from peat_lightning.budgets.expected import Expected
from peat_lightning.ops.blueprint import Blueprint
from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.dry_run import dry_run
from peat_lightning.ops.function import AppliedFunction
from peat_lightning.ops.trees import Slot, lookups
from peat_lightning.support.messages import PeatError
from peat_lightning.support.tensors import span
from peat_lightning.verdict.findings import Finding
from peat_lightning.verdict.judge.comparison import error_of
from peat_lightning.verdict.variations.sequences import INTERLEAVED, REFILLED, other_values

MARK = "# Written by peat-lightning."
_MOST_LITERAL_ELEMENTS = 96
#: Enough to give each dtype's value back.
_DIGITS = {torch.bfloat16: 4, torch.float16: 5, torch.float32: 9}
_POISONED = """\
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)  # so that torch.empty gives NaN
    try:
{body}
    finally:
        torch.use_deterministic_algorithms(was_deterministic)"""
_IMPORTS = {
    "sys.": "import sys",
    "import_module(": "from importlib import import_module",
    r"\b(inf|nan)\b": "from math import inf, nan",
    "Path(": "from pathlib import Path",
    "torch.": "import torch",
    "load_file(": "from safetensors.torch import load_file",
    "with interpreted(": "from peat_lightning import interpreted",
}
_TAKEN = {"kernel", "output", "result", "expected", "budget", "error", "stored", "torch", "sys", "inf", "nan"}
_TAKEN |= {"given", "before", "after", "changed", "lean", "import_module", "load_file", "Path", "bytes", "set"}


class Script:
    def __init__(self, finding: Finding, call: Call, expected: Expected, results: Results, given: Any) -> None:
        self._finding, self._call, self._expected, self._results, self._given = finding, call, expected, results, given
        #: The sequence of calls, if it is one, and the call that it makes beside the judged one.
        self._sequence, self._other = finding.variation_id, other_values(call)
        self.stored: dict[str, Tensor] = {}
        self._needs_backward = finding.phase != "fwd" or finding.kind in ("mutation", "out_of_bounds")
        self._taken = set(_TAKEN)
        self._names = {name: self._identifier(name) for name in self._call.tensors}
        self._gradients = {n: self._identifier("dO" + n.removeprefix(call.op.output)) for n in call.grad_outputs}

    def render(self, loading: list[str], launch: str | None) -> str:
        """`launch` holds the arguments of `interpreted`, for a Triton kernel."""
        lines = list(filter(None, [*self._tensors(), *self._calls(), *self._checks()]))
        opening = ['stored = load_file(Path(__file__).with_suffix(".safetensors"))'] if self.stored else []
        wrap = partial(textwrap.fill, width=116, subsequent_indent="    ", break_long_words=False)
        wrapped = (wrap(line) if "tensor([" in line else line for line in lines)
        body = textwrap.indent("\n".join([*loading, *opening, *wrapped]), "    ")
        if launch:
            body = f"    with interpreted({launch}):\n{textwrap.indent(body, '    ')}"
        if self._finding.kind == "nonfinite":
            body = _POISONED.format(body=textwrap.indent(body, "    "))
        imports = [line for word, line in _IMPORTS.items() if (re.search(word, body) if "|" in word else word in body)]
        finding = self._finding
        where = f" in {finding.layer}" if finding.layer else ""
        case = {"finding": f"{finding.kind}{where}, {finding.variation}: {finding.message}"}
        return "\n".join([MARK, *imports, "", f"CASE = {case!r}", "", "", "def test_kernel():", body, ""])

    def _identifier(self, text: str) -> str:
        name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")[:30]
        name = name if name.isidentifier() and not keyword.iskeyword(name) else f"tensor_{name}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _values(self, tensor: Tensor, digits: int | None = None) -> str:
        device = "" if tensor.is_cpu or tensor.dtype == torch.float64 else f", device={tensor.device.type!r}"
        tensor = tensor.detach()
        if tensor.numel() > _MOST_LITERAL_ELEMENTS or tensor.is_complex():
            self.stored[key := str(len(self.stored))] = tensor.cpu().contiguous().clone()
            return f"stored[{key!r}]" + (f".to({tensor.device.type!r})" if device else "")
        if not tensor.numel():
            return f"torch.zeros({tuple(tensor.shape)}, dtype={tensor.dtype}{device})"
        digits = digits or _DIGITS.get(tensor.dtype, 12)
        values = _rounded(tensor, digits)
        return f"torch.tensor({values}, dtype={tensor.dtype}{device})"

    def _laid_out(self, tensor: Tensor) -> str:
        if tensor.is_contiguous() and not tensor.storage_offset():
            return self._values(tensor)
        once = tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]
        size = tensor.storage_offset() + max(span(tuple(tensor.shape), tensor.stride()), tensor.numel())
        fill = "nan" if tensor.is_floating_point() else 0
        gaps = f"torch.full(({size},), {fill}, dtype={tensor.dtype}, device={tensor.device.type!r})"
        view = f"{gaps}.as_strided({tuple(once.shape)}, {tensor.stride()}, {tensor.storage_offset()})"
        expansion = f".expand({tuple(tensor.shape)})" if once.shape != tensor.shape else ""
        return f"{view}.copy_({self._values(once)}){expansion}"

    def _tensors(self) -> Iterator[str]:
        wanted = {operand.argument for operand in self._call.differentiable} if self._call.grad_outputs else set()
        for name, tensor in self._call.tensors.items():
            yield f"{self._names[name]} = {self._laid_out(tensor)}" + ".detach().requires_grad_()" * (name in wanted)
        for name, tensor in self._call.grad_outputs.items() if self._needs_backward else ():
            yield f"{self._gradients[name]} = {self._laid_out(tensor)}"

    def _source(self, value: Any, names: Mapping[str, str]) -> str:
        if isinstance(value, Slot):
            return names[value.name]
        if isinstance(value, tuple | list):
            items = ", ".join(self._source(item, names) for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        if isinstance(value, dict):
            pairs = (f"{self._source(key, names)}: {self._source(item, names)}" for key, item in value.items())
            return "{" + ", ".join(pairs) + "}"
        if value is None or type(value) in (bool, int, float, str, torch.dtype):
            return repr(value)
        raise PeatError(f"no reproducer can hold a {type(value).__name__} as an argument; pass plain values")

    def _invocation(self, names: Mapping[str, str]) -> str:
        call, (positional, keywords) = self._call, self._call.form
        module = call[positional[0]] if positional and isinstance(call[positional[0]], Blueprint) else None
        args = tuple(Slot(name) if name in names else call[name] for name in positional[module is not None :])
        kwargs = {name: Slot(name) if name in names else call[name] for name in keywords}
        if isinstance(self._given, type):
            (bound := AppliedFunction(self._given).__signature__.bind(*args, **kwargs)).apply_defaults()
            return f"kernel.apply(*{self._source(bound.args, names)})"
        if module is not None and isinstance(held := getattr(self._given, "original", self._given), torch.nn.Module):
            theirs = {name: getattr(self._given, "names", {}).get(name, name) for name in held.state_dict()}
            slots = {name: Slot(theirs[name]) for name in theirs if theirs[name] in names}
            target = f"kernel.train({bool(module.attributes.get('training'))})"
            given = ", ".join(self._source(part, names) for part in (slots, args, kwargs))
            return f"torch.func.functional_call({target}, {given})"
        listed = [self._source(arg, names) for arg in args] + ([f"**{self._source(kwargs, names)}"] if kwargs else [])
        return f"kernel({', '.join(listed)})"

    def _calls(self) -> Iterator[str]:
        call, invocation = self._call, self._invocation(self._names)
        has_others = self._sequence in (INTERLEAVED, REFILLED) or self._finding.kind == "shared_buffer"
        others = {n: self._values(t) for n, t in self._other.tensors.items() if has_others and t is not call[n]}
        if self._finding.kind in ("mutation", "out_of_bounds"):
            yield f"given = [{', '.join([*self._names.values(), *self._gradients.values()])}]"
            yield "before = [bytes(tensor.untyped_storage().cpu()) for tensor in given]"
        if call.autocast:
            invocation = f"torch.autocast({call.device.type!r}, {call.autocast})(lambda: {invocation})()"
        if not call.grad_outputs:
            invocation = f"torch.no_grad()(lambda: {invocation})()"
        for name, values in others.items() if self._sequence == REFILLED else ():
            variable = self._names[name]
            yield from (f"kept_{variable} = {variable}.detach().clone()", f"{variable}.detach().copy_({values})")
        if self._sequence == REFILLED:
            yield f"{invocation}  # an earlier call, with other values in the same tensors"
            yield from (f"{self._names[name]}.detach().copy_(kept_{self._names[name]})" for name in others)
        elif self._sequence != INTERLEAVED:
            yield f"{invocation}  # an earlier call" if self._sequence == "given.repeated" else ""
        yield f"output = {invocation}"
        if self._sequence == INTERLEAVED or self._finding.kind == "shared_buffer":
            for name, values in others.items():
                yield f"other_{self._names[name]} = {values}.requires_grad_({bool(call.grad_outputs)})"
            renamed = self._names | {name: f"other_{self._names[name]}" for name in others}
            yield f"{self._invocation(renamed)}  # another layer's call"
        if call.grad_outputs and self._needs_backward:
            outputs = ", ".join(self._result(name) for name in call.grad_outputs)
            yield f"torch.autograd.backward([{outputs}], [{', '.join(self._gradients.values())}])"

    def _result(self, name: str) -> str:
        if name in self._names and name in self._expected.updated:
            return self._names[name]
        if operand := next((o for o in self._call.operands if o.gradient == name), None):
            return f"{self._names[operand.argument]}.grad"
        paths = dict(lookups(dry_run(self._call, backward=False).returned, self._call.op.output))
        if name not in paths:
            raise PeatError(f"no reproducer can pick {name} from what the kernel returns; return a tensor")
        return f"torch.as_tensor(output{paths[name]})" if name in self._expected.numbers else f"output{paths[name]}"

    def _checks(self) -> Iterator[str]:
        finding, expected, name = self._finding, self._expected, self._finding.output or ""
        if finding.kind in ("mutation", "out_of_bounds"):
            spared = [index for index, argument in enumerate(self._names) if argument in expected.updated]
            yield "after = [bytes(tensor.untyped_storage().cpu()) for tensor in given]"
            yield "changed = [index for index in range(len(given)) if after[index] != before[index]]"
            yield f"assert set(changed) <= set({spared}), 'it wrote where it was only given to read'"
        if name not in expected.forms:
            return
        form, answer, limit = expected.forms[name], expected.answers[name], expected.surest_budget(name).limit
        yield f"result = {self._result(name)}"
        if finding.kind == "nan_lost":
            yield "assert result.isnan().any()"
        elif finding.kind in ("shape", "dtype", "missing_gradient"):
            yield f"assert result is not None and (result.shape, result.dtype) == ({tuple(form.shape)}, {form.dtype})"
        else:
            yield f"expected = {self._values(answer)}  # in FP64"
            yield f"budget = {self._values(limit * 1.01, digits=3)}  # what rounding explains"
            values = "torch.view_as_real(result)" if form.is_complex() else "result"
            yield f"error = {values}.detach().cpu().double() - expected"
            finite = "" if answer.isfinite().all() else "[expected.isfinite()]"
            yield f"assert (error.abs() <= budget){finite}.all()"
            yield from self._aggregate_check(name, answer, limit)

    def _aggregate_check(self, name: str, answer: Tensor, limit: Tensor) -> Iterator[str]:
        """Where every element is inside its budget, the error as a whole leans, by well over half of this."""
        result = self._results.get(name)
        if result is not None and ((error := error_of(result, answer)).abs() <= limit).all():
            leans = {
                side: float((error * weights / limit**2).sum() / (answer / limit).square().sum())
                for side, weights in (("expected", answer), ("expected.abs()", answer.abs()))
            }
            side = max(leans, key=lambda key: abs(leans[key]))
            yield f"lean = (error * {side} / budget**2).sum() / (expected / budget).square().sum()"
            yield f"assert lean.abs() <= {0.6 * abs(leans[side]):.2g}"


def _rounded(tensor: Tensor, digits: int) -> Any:
    def each(value: Any) -> Any:
        if isinstance(value, list):
            return [each(item) for item in value]
        is_moderate = isinstance(value, float) and math.isfinite(value) and abs(value) < 6e4
        return float(f"{value:.{digits}g}") if is_moderate else value

    return each((tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor).tolist())
