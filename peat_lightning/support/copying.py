"""`deepcopy` shares functions. So the copy of a model with a closure as its `forward` would run the original."""

from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

#: As `deepcopy` fills it: from the id of each original to its copy.
Memo = dict[int, Any]


def rebind_closures(memo: Memo) -> None:
    """After a `deepcopy`: each function that the copies hold closes over copies too."""
    copies = [value for key, value in memo.items() if key not in (id(value), id(memo))]
    for value in copies:
        table = value if isinstance(value, dict) else getattr(value, "__dict__", None)
        for key, item in list(table.items()) if isinstance(table, dict) else ():
            if isinstance(item, FunctionType | MethodType | partial) and (rebound := _rebound(item, memo)) is not item:
                table[key] = rebound  # type: ignore[index]


def _rebound(value: Any, memo: Memo) -> Any:
    if isinstance(value, MethodType):
        parts = _rebound(value.__func__, memo), memo.get(id(value.__self__), value.__self__)
        return value if parts[0] is value.__func__ and parts[1] is value.__self__ else MethodType(*parts)
    if type(value) is partial and (function := _rebound(value.func, memo)) is not value.func:
        return partial(function, *value.args, **value.keywords)
    if id(value) in memo or not isinstance(value, FunctionType):
        return memo.get(id(value), value)
    memo[id(value)] = value  # it may close over itself
    cells = [_cell_for(cell, memo) for cell in value.__closure__ or ()]
    if any(new is not old for new, old in zip(cells, value.__closure__ or (), strict=True)):
        made = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, tuple(cells))
        made.__kwdefaults__, memo[id(value)] = value.__kwdefaults__, made
        vars(made).update(vars(value))
    return memo[id(value)]


def _cell_for(cell: CellType, memo: Memo) -> CellType:
    try:
        content = cell.cell_contents
    except ValueError:  # it is not assigned yet
        return cell
    return cell if (rebound := _rebound(content, memo)) is content else CellType(rebound)
