"""Confirms each failure that `peat check DATA/generated_kernels` finds, with none of our code.

The solutions run in Triton's own interpreter, after a few replacements in their text. Each also meets the usual rule:
`allclose` at 1e-2, on the problem's own inputs.
"""

import argparse
import os
import re
import runpy
import tempfile
from pathlib import Path
from unittest.mock import Mock, patch

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import pandas as pd
import torch
from triton.runtime import autotuner, interpreter

from tables import show

FOR_THE_CPU = {r"\.is_cuda\b": ".is_cpu", r"""(["'])cuda\1""": '"cpu"', r"\.cuda\(\)": "", r"libdevice\.": "tl.math."}


def as_given(*inputs):
    return inputs


def padded(x):
    return [torch.cat([x, torch.full_like(x, 5)], -1)[..., : x.shape[-1]]]


def transposed(x):
    return [x.mT.contiguous().mT]


def sliced(x):
    return [torch.stack([x, torch.full_like(x, 5)], -1)[..., 0]]


def of_shape(*shape):
    return lambda *inputs: [torch.rand(shape) for _ in inputs]


#: By a problem's number: the kind of fault, and from its inputs, those that show it.
FAILURES = {
    **dict.fromkeys(("1_100", "1_94", "1_96", "1_98"), ("a loss of shape (1,)", as_given)),
    **dict.fromkeys(("1_88", "2_53", "2_55", "2_97", "1_33"), ("wrong on the given call", as_given)),
    **dict.fromkeys(("1_2", "2_99"), ("a stray read on the given call", as_given)),
    **dict.fromkeys(("1_19", "1_28", "1_30", "1_35", "1_36", "1_48"), ("ignores strides", padded)),
    **dict.fromkeys(("1_21", "1_32", "1_41"), ("ignores strides", transposed)),
    **dict.fromkeys(("1_22", "1_40"), ("ignores strides", sliced)),
    **dict.fromkeys(("1_38", "1_39"), ("an eps that the problem lacks", lambda x: [x / 1024])),
    "1_13": ("a stray read at another size", of_shape(31, 31)),
    "1_14": ("wrong at another size", of_shape(263, 263)),
    "1_24": ("wrong at another size", of_shape(32, 4099)),
    "1_1": ("FP16 inside an FP32 kernel", as_given),
}


def built(file, name, settings):
    text = file.read_text()
    for pattern, replacement in FOR_THE_CPU.items():
        text = re.sub(pattern, replacement, text)
    (copy := Path(tempfile.mkdtemp()) / file.name).write_text(text)
    names = runpy.run_path(str(copy))
    torch.manual_seed(0)
    return names[name](*(names["get_init_inputs"]() if settings is None else settings)), names


class Strays:
    """Counts the lanes that a launch reads or writes outside its arguments, and keeps them from it."""

    def __init__(self):
        self.count, self.spans = 0, []
        launch, builder = interpreter.GridExecutor.__call__, interpreter.InterpreterBuilder
        load, store = builder.create_masked_load, builder.create_masked_store

        def launched(executor, *args, **kwargs):
            storages = [own.untyped_storage() for own in (*args, *kwargs.values()) if torch.is_tensor(own)]
            self.spans = [(own.data_ptr(), own.data_ptr() + own.nbytes()) for own in storages]
            return launch(executor, *args, **kwargs)

        interpreter.GridExecutor.__call__ = launched
        builder.create_masked_load = lambda own, at, mask, *rest: load(own, at, self.inside(at, mask), *rest)
        builder.create_masked_store = lambda own, at, x, mask, *rest: store(own, at, x, self.inside(at, mask), *rest)

    def inside(self, pointers, mask):
        inside = np.any([(start <= pointers.data) & (pointers.data < end) for start, end in self.spans], 0)
        self.count += int((mask.data.astype(bool) & ~inside).sum())
        return interpreter.TensorHandle(mask.data.astype(bool) & inside, mask.dtype)


def compared(folder, change, strays):
    problem, names = built(folder / "problem.py", "Model", None)
    solution, _ = built(folder / "solution.py", "ModelNew", names["get_init_inputs"]())
    waiting = list(problem.parameters())
    for parameter in solution.parameters():  # each gets the problem's next one of its shape
        if (index := next((i for i, own in enumerate(waiting) if own.shape == parameter.shape), None)) is not None:
            parameter.data = waiting.pop(index).data.clone()
    inputs, strays.count = change(*names["get_inputs"]()), 0
    with torch.no_grad():
        result, plain = solution(*inputs), problem(*inputs)
        stale = [
            n for n, own in solution.named_buffers() if not own.allclose(dict(problem.named_buffers()).get(n, own))
        ]
        exact = problem.double()(*(x.double() if x.is_floating_point() else x for x in inputs))
    errors = [float((own - exact).abs().max() / exact.abs().max()) for own in (result, plain)]
    accepts = torch.allclose(result.float(), plain, rtol=1e-2, atol=1e-2)
    return {
        "error": errors[0],
        "torch's error": errors[1],
        "same shape": result.shape == plain.shape,
        "wrong buffers": len(stale),
    }, accepts


def row_for(folder, strays):
    kind, change = FAILURES.get("_".join(folder.name.split("_")[:2]), ("", None))
    row = {"solution": folder.name[:40], "fault": kind}
    try:
        row["allclose"] = "accepts" if compared(folder, as_given, strays)[1] else "rejects"
    except Exception as error:
        row["allclose"] = f"cannot run ({type(error).__name__})"
    if change:
        row |= compared(folder, change, strays)[0] | {"stray lanes": strays.count}
        row["confirmed"] = bool(strays.count or row["wrong buffers"]) or not (
            row["same shape"] and row["error"] <= 10 * row["torch's error"]
        )
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("PEAT_DATA"), help="holds generated_kernels/")
    folders = sorted(own.parent for own in parser.parse_args().data.glob("generated_kernels/*/solution.py"))
    torch.use_deterministic_algorithms(True)  # so that what is never written is NaN
    timers = patch.multiple(torch.cuda, synchronize=Mock(), Event=lambda **_: Mock(elapsed_time=lambda _: 1.0))
    with timers, patch.object(autotuner.Autotuner, "_bench", lambda *_, **__: [1.0] * 3):
        strays = Strays()
        table = pd.DataFrame([row_for(folder, strays) for folder in folders])
    counts = table.groupby(["allclose", "fault"]).size().reset_index(name="solutions")
    show({"Faults": table[(table["fault"] != "") | (table["allclose"] != "accepts")], "Counts": counts}, as_json=False)


if __name__ == "__main__":
    main()
