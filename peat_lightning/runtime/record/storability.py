"""Whether a registered op's call will come back from a recording as it went in."""

import msgspec
import torch

from peat_lightning.ops.blueprint import Blueprint
from peat_lightning.ops.running import run
from peat_lightning.ops.trees import named_leaves
from peat_lightning.recording.settings import Unstorable, decode
from peat_lightning.recording.stored_call import StoredCall
from peat_lightning.runtime.intercept.recognition import disagreement
from peat_lightning.support.messages import one_line

_REMEDY = "register a class with a reference that takes only tensors and plain values"


def why_unstorable(stored: StoredCall, *, thoroughly: bool) -> str | None:
    """A module is stored without the attributes that cannot be. `thoroughly` runs it, to see if it misses them."""
    try:
        settings = msgspec.json.decode(stored.entry.encoded())["settings"]
    except Unstorable as error:
        return f"{error}; {_REMEDY}"
    if not thoroughly or not any(isinstance(v, Blueprint) for v in named_leaves(stored.entry.settings, "").values()):
        return None
    call = stored.load(torch.device(stored.entry.device)).but(grad_outputs={})
    read_back = call.replace({name: decode(value) for name, value in settings.items()})
    expected = run(call)
    try:
        problem = disagreement(run(read_back), expected, call)
    except Exception as error:
        problem = one_line(error)
    return problem and f"its module needs more than its tensors and plain attributes ({problem}); {_REMEDY}"
