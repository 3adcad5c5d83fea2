"""Finds every name that a registered function has, and the module that a call of it belongs to."""

import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from peat_lightning.ops.registry import RegisteredFunction
from peat_lightning.runtime.intercept.finders import forward_of
from peat_lightning.step.stand_ins import Holder, held_by
from peat_lightning.support.torch_names import running_modules, tree_leaves


@dataclass(frozen=True, eq=False)
class FunctionCalls:
    """Stands for the layers of a registered function: the modules that call it, which show only as it runs."""

    op: RegisteredFunction
    #: The modules whose calls are wanted, and the name of each of the model's, by `id`.
    chosen: frozenset[str]
    names: Mapping[int, str]
    model: nn.Module
    holders: list[Holder]
    #: Whether it was asked for by name, and not through `op="all"`.
    is_expected: bool

    weight: ClassVar[None] = None

    @property
    def name(self) -> str:
        return f"{self.op.name}()"

    def caller(self, arguments: Any) -> str | None:
        """A call from outside the model, as of a loss, is the model's own if a gradient flows through it."""
        name = next((self.names[id(module)] for module in running_modules() if id(module) in self.names), None)
        if name is None and torch.is_grad_enabled():
            trains = any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(arguments))
            name = self.names.get(id(self.model)) if trains else None
        return name if name in self.chosen else None


def find_holders(op: RegisteredFunction, model: nn.Module) -> list[Holder]:
    """Its own module's name for it, those that `from ... import` made, and the model's attributes and closures."""
    functions = [op.target, *{forward_of(module) for module in model.modules()}]
    functions = [plain for function in functions if inspect.isfunction(plain := inspect.unwrap(function))]
    loaded = [module for name, module in list(sys.modules.items()) if not _is_internal(name)]
    spaces = [object.__getattribute__(module, "__dict__") for module in loaded if isinstance(module, ModuleType)]
    spaces += [*(function.__globals__ for function in functions), *map(vars, model.modules())]
    distinct = {id(space): space for space in spaces}.values()
    holders: list[Holder] = [
        (namespace, name) for namespace in distinct for name, value in list(namespace.items()) if value is op.target
    ]
    holders += [cell for function in functions for cell in function.__closure__ or () if held_by(cell) is op.target]
    return holders


def _is_internal(module: str) -> bool:
    return module.startswith(("torch._", "peat_lightning.")) and not module.startswith("peat_lightning.recipes")
