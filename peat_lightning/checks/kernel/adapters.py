"""Whatever the user hands over as a kernel, as a function that takes the op's call."""

import copy
import inspect
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn

from peat_lightning.ops.blueprint import Blueprint
from peat_lightning.ops.call import Call
from peat_lightning.ops.function import as_function, call_module, name_of
from peat_lightning.ops.op import BuiltinOp, Op
from peat_lightning.ops.registry import ModuleWithReference, WholeModule
from peat_lightning.support.messages import PeatError, listing, one_line
from peat_lightning.support.tensors import same_bits
from peat_lightning.support.torch_names import by_plain_name, plain_name, tree_leaves
from peat_lightning.verdict.run import Kernel
from peat_lightning.verdict.variations.variation import module_tensors


def as_kernel(kernel: Any, op: Op) -> Kernel:
    """A kernel that cannot take the op's call is a mistake in its use, and not a refusal."""
    if isinstance(function := as_function(kernel, "kernel"), ModuleKernel):
        return function
    if op.function is call_module and isinstance(function, nn.Module):
        return ModuleKernel(function)
    if op.function is call_module and not isinstance(op, WholeModule):
        if held := getattr(op, "module", nn.Module()).state_dict():
            raise PeatError(f"the reference holds {listing(held, most=3)}, so the kernel must be a module with them")
        return partial(_without_module, function)
    if isinstance(function, nn.Module) and function.state_dict():
        raise PeatError(
            f"the kernel is a module with {listing(function.state_dict(), most=3)}, and the reference has no place for "
            "them; give a module as the reference too, or pass the parameters to both as arguments"
        )
    if isinstance(op, BuiltinOp | ModuleWithReference):
        require_fit(function, op.name, *op.form)
    return function


def require_fit(kernel: Kernel, op: str, positional: tuple[str, ...], keywords: tuple[str, ...]) -> None:
    if problem := misfit(kernel, len(positional), keywords):
        call = ", ".join([*positional, *(["*", *keywords] if keywords else [])])
        raise PeatError(f"the kernel, {name_of(kernel)}, cannot be called as {op}({call}): {problem}; wrap it")


def misfit(kernel: Kernel, positional: int, keywords: tuple[str, ...]) -> str | None:
    """Why the kernel cannot take such a call, if that can be told without calling it."""
    if isinstance(kernel, ModuleKernel):
        return misfit(kernel.module.forward, positional - 1, keywords)
    try:
        signature = inspect.signature(kernel, follow_wrapped=False)
    except (TypeError, ValueError):
        return None
    try:
        signature.bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return None


def _without_module(kernel: Kernel, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return kernel(*args, **kwargs)


class ModuleKernel:
    """A copy of the user's module, which computes with the tensors and in the mode of the reference's."""

    def __init__(self, module: nn.Module, names: Mapping[str, str] = {}) -> None:
        """`names` are the reference's for the module's tensors, where they differ."""
        self.original, self.names, self.__name__ = module, names, type(module).__name__
        held = {id(tensor): tensor for tensor in chain(module.parameters(), module.buffers())}
        try:
            self.module = copy.deepcopy(module, held)  # a call replaces those tensors, so they need no copy
        except Exception as error:
            raise PeatError(f"the kernel's module cannot be copied ({one_line(error)}); pass a function") from error
        self._own_buffers = {name: buffer.clone() for name, buffer in module.named_buffers(remove_duplicate=False)}
        #: The reference's tables, where the kernel builds another. No state dict would replace those.
        self._unshared: dict[str, Tensor] = {}

    def _theirs(self, name: str) -> str:
        return self.names.get(name) or plain_name(name)

    def fixed_lengths(self, call: Call) -> frozenset[int]:
        """A module with a setting such as `out_features` is built for its sizes, and may read them from there."""
        settings = tree_leaves([[*vars(part).values()] for part in self.module.modules()])
        numbers = {setting for setting in settings if type(setting) is int and setting > 2}
        held = {length for name in module_tensors(call) for length in call[name].shape}
        return frozenset(numbers | held if numbers else ())

    def require_match(self, call: Call) -> None:
        blueprint = call[call.form.positional[0]]
        assert isinstance(blueprint, Blueprint)
        reference, loadable = blueprint.build(call.tensors), self.module.state_dict().keys()
        ours = {
            self._theirs(name): parameter for name, parameter in self.module.named_parameters(remove_duplicate=False)
        }
        theirs = _parameters(reference)
        tables = by_plain_name(reference.named_buffers(remove_duplicate=False))
        for name, buffer in self._own_buffers.items():
            table = tables.get(self._theirs(name))
            if name not in loadable and table is not None and not same_bits(buffer.to(table), table):
                self._unshared[self._theirs(name)] = table
        for side, lacking in (("kernel", theirs.keys() - ours.keys()), ("reference", ours.keys() - theirs.keys())):
            if lacking := lacking - {*self.names.values()}:
                raise PeatError(
                    f"the two modules' parameters differ: the {side} lacks {listing(sorted(lacking))}; "
                    "give them the same names, or compare two functions that take the parameters as arguments"
                )
        if misshapen := [name for name in ours if name in theirs and ours[name].shape != theirs[name].shape]:
            name = misshapen[0]
            raise PeatError(
                f"the two modules' parameters differ: {name!r} is {tuple(ours[name].shape)} in the kernel and "
                f"{tuple(theirs[name].shape)} in the reference; build both with the same sizes"
            )

    def __call__(self, reference: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        given = _parameters(reference) | by_plain_name(reference.named_buffers(remove_duplicate=False))
        for name, table in self._unshared.items():
            if not same_bits(given.pop(name).detach(), table):
                raise ValueError(f"its own {name!r} is not the reference's, and cannot follow a change in that")
        modes = by_plain_name((name, part.training) for name, part in reference.named_modules())
        for name, part in self.module.named_modules():
            part.training = modes.get(plain_name(name), reference.training)
        device = next(iter(given.values())).device if given else None
        tensors = {name: given[self._theirs(name)] for name, _ in self.module.named_parameters(remove_duplicate=False)}
        tensors |= {
            name: given.get(self._theirs(name), buffer.to(device)) for name, buffer in self._own_buffers.items()
        }
        # They stay in place for the backward pass, in which a checkpointed module runs again.
        for name, tensor in tensors.items():
            owner, _, leaf = name.rpartition(".")
            part = self.module.get_submodule(owner)
            (part._parameters if leaf in part._parameters else part._buffers)[leaf] = tensor  # type: ignore[assignment]
        return self.module(*args, **kwargs)


def _parameters(module: nn.Module) -> dict[str, Tensor]:
    return by_plain_name(module.named_parameters(remove_duplicate=False))
