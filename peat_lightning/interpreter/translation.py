"""A Triton function as Python, with the compiler's meaning for numbers, loops, `and`, `or` and calls."""

import ast
import builtins
import inspect
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

import triton.language as tl

from peat_lightning.interpreter.arithmetic import BranchesOnABlock
from peat_lightning.interpreter.libdevice import library_function
from peat_lightning.support.code import is_users, parsed
from peat_lightning.support.deadline import require_time


def plain(value: Any) -> Any:
    return value.value if type(value) is tl.constexpr else value


def _helper(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name("_language", ast.Load()), name, ast.Load()), list(arguments), [])


class _Translator(ast.NodeTransformer):
    def __init__(self, own_names: tuple[str, ...]) -> None:
        self._own_names = own_names

    def visit(self, node: ast.AST) -> Any:
        changed = ast.copy_location(super().visit(node), node)
        if not isinstance(node, ast.stmt):
            return changed
        ran = ast.Expr(ast.Call(ast.Name("_ran", ast.Load()), [ast.Constant(node.lineno)], []))
        return [ast.copy_location(ran, node), changed]

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        is_unpacked = isinstance(node.targets[0], ast.Tuple)
        return ast.Assign(node.targets, _helper("variables" if is_unpacked else "variable", self.visit(node.value)))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        helper = "plain" if "constexpr" in ast.unparse(node.annotation) else "variable"
        return ast.Assign([node.target], _helper(helper, self.visit(node.value))) if node.value else ast.Pass()

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.Pass()  # it is compiled only for debugging

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return node if node.id in self._own_names else _helper("plain", node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        return _helper("plain", node) if isinstance(node.ctx, ast.Load) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        return _helper("value_of", node.value) if node.attr == "value" and isinstance(node.ctx, ast.Load) else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = ast.copy_location(_helper("callee", node.func), node)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        nothing = ast.arguments([], [], None, [], [], None, [])
        later = (ast.Lambda(nothing, self.visit(value)) for value in node.values)
        return _helper("logical", ast.Constant(isinstance(node.op, ast.And)), *later)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _helper("negated", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_If(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = _helper("truth", node.test)
        return node

    visit_IfExp = visit_While = visit_If


@lru_cache(maxsize=512)
def _maker(source: str, file: str, line: int, own_names: tuple[str, ...], captured: tuple[str, ...]) -> CodeType:
    """Of a function that takes the helpers and what the kernel captured, and returns the kernel."""
    kernel = parsed(source, line)
    assert isinstance(kernel, ast.FunctionDef)
    kernel.decorator_list, kernel.returns, kernel.args.defaults = [], None, []
    for argument in (node for node in ast.walk(kernel.args) if isinstance(node, ast.arg)):
        argument.annotation = None
    translator = _Translator(own_names)
    kernel.name, kernel.body = "_kernel", [node for statement in kernel.body for node in translator.visit(statement)]
    module = ast.parse(f"def make({', '.join(('_language', '_ran', *captured))}): return _kernel")
    module.body[0].body.insert(0, kernel)  # type: ignore[attr-defined]
    code = compile(ast.fix_missing_locations(module), file, "exec")
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))


class Language:
    """What translated kernels call."""

    plain = staticmethod(plain)

    def __init__(self, semantic: Any, lines: dict[CodeType, set[int]]) -> None:
        self._semantic, self._lines = semantic, lines
        self._translated: dict[Any, Callable[..., Any]] = {}
        #: What stands for a function that a kernel reaches under another name than `tl.name`.
        self.aliases: dict[Any, Any] = {builtins.range: self.range, builtins.print: lambda *_, **__: None}
        self.aliases |= {min: partial(self._extreme, min, "minimum"), max: partial(self._extreme, max, "maximum")}

    def of(self, kernel: Any) -> Callable[..., Any]:
        if (function := kernel.fn) not in self._translated:
            code = function.__code__
            known = hasattr(kernel, "raw_src") and (kernel.raw_src, kernel.starting_line_number)
            source, line = known or inspect.getsourcelines(function)
            own_names = (*code.co_varnames, *code.co_cellvars)
            make = FunctionType(
                _maker("".join(source), code.co_filename, line, own_names, code.co_freevars), function.__globals__
            )
            ran = self._lines.setdefault(code, set()) if is_users(function.__module__) else set()
            translated = make(self, ran.add, *(cell.cell_contents for cell in function.__closure__ or ()))
            translated.__defaults__ = tuple(map(plain, function.__defaults__ or ()))
            self._translated[function] = translated
        return self._translated[function]

    def callee(self, function: Any) -> Any:
        if type(function) is FunctionType and function.__module__.endswith(".libdevice"):
            return library_function(function.__name__, self._semantic)
        if type(function) in (FunctionType, type, type(min)) and function in self.aliases:
            return self.aliases[function]
        return partial(function, _semantic=self._semantic) if tl.core.is_builtin(function) else function

    def variable(self, value: Any) -> Any:
        value = plain(value)
        return self._semantic.to_tensor(value) if isinstance(value, int | float) else value

    def variables(self, values: Any) -> list[Any]:
        return [self.variable(value) for value in values]

    def value_of(self, holder: Any) -> Any:
        return getattr(holder, "value", holder)

    def truth(self, condition: Any) -> bool:
        require_time()  # a loop may never end
        if isinstance(condition, tl.tensor) and condition.handle.data.size != 1:
            raise BranchesOnABlock
        return bool(condition)

    def negated(self, value: Any) -> Any:
        return value.__not__() if isinstance(value, tl.tensor) else not value

    def logical(self, is_and: bool, *operands: Callable[[], Any]) -> Any:
        """Only a constant cuts it short. Tensors are combined element by element."""
        combined = value = None
        for operand in operands:
            if isinstance(value := operand(), tl.tensor):
                combine = self._semantic.logical_and if is_and else self._semantic.logical_or
                combined = value if combined is None else combine(combined, value)
            elif bool(value) is not is_and:
                return value
        return value if combined is None else combined

    def range(self, arg1: Any, arg2: Any = None, step: Any = None, **_: Any) -> Iterator[Any]:
        """Its variable is a tensor, which divides toward zero and can overflow."""
        bounds = [0, arg1] if arg2 is None else [arg1, arg2]
        bounds = [*map(plain, bounds), 1 if step is None else plain(step)]
        is_wide = any(isinstance(bound, tl.tensor) and bound.dtype.primitive_bitwidth > 32 for bound in bounds)
        for index in builtins.range(*bounds):
            require_time()
            yield self._semantic.scalar_constant(index, tl.int64 if is_wide else tl.int32)

    def _extreme(self, of_numbers: Callable[..., Any], name: str, *values: Any, **kwargs: Any) -> Any:
        if not any(isinstance(value, tl.tensor) for value in values):
            return of_numbers(*map(plain, values))
        extreme, *others = values
        for other in others:
            extreme = getattr(tl, name)(extreme, other, **kwargs)
        return extreme
