"""From a function's code to code in which each call, operator and write goes through a runtime.

The whole top-level statement around the function is compiled, and never run. So closures, private
names and `super()` mean what they did, and each instruction keeps the user's file and line.
"""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import linecache
import warnings
import weakref
from types import CodeType, ModuleType
from typing import Any, TypeVar

from gradrules.core.locks import new_lock
from gradrules.core.mentions import nested_code

# Stands for the runtime until the code is compiled. As a constant, it needs no name in any scope.
_RUNTIME = "\0gradrules runtime"
H = TypeVar("H")
_FLAGS = __future__.annotations.compiler_flag
_rewriting = new_lock()  # neither `ast.parse` nor `catch_warnings` is safe from other threads
_rewritten: dict[int, CodeType | str | None] = {}  # by the id of a living code object


runtime = ModuleType("runtime")  # only a hashable object can be a constant of code


def in_runtime(helper: H, name: str = "") -> H:
    """Extension point: offer a helper to rewritten code, which calls it by name.

    Helpers rewrite the functions that they are given, so this module cannot import them.
    """
    setattr(runtime, name or helper.__name__, helper)  # type: ignore[attr-defined]
    return helper


in_runtime(globals)


def rewritten(code: CodeType, module_globals: dict[str, Any]) -> CodeType | str:
    """The new code, or the reason why there is none."""
    try:
        return _rewritten[id(code)] or code
    except KeyError:
        with _rewriting:
            result = _rewrite(code, module_globals)
    _remember(code, result)
    return result


def _remember(code: CodeType, result: CodeType | str | None) -> None:
    _rewritten[id(code)] = result
    weakref.finalize(code, _rewritten.pop, id(code), None)


def _rewrite(code: CodeType, module_globals: dict[str, Any]) -> CodeType | str:
    source = "".join(linecache.getlines(code.co_filename, module_globals))
    if not source:
        return "its source is not available"
    flags = code.co_flags & _FLAGS
    try:
        tree, whole = _parse(source, code.co_filename, flags)
    except (SyntaxError, ValueError):
        return "its source file no longer compiles"
    line = code.co_firstlineno
    statements = [s for s in tree.body if _first_line(s) <= line <= (s.end_lineno or 0)]
    # A notebook compiles each statement alone, which can give other instructions.
    for original in (whole, _compile(statements, code.co_filename, flags)):
        for place, candidate in enumerate(_namesakes(original, code)):
            if _matches(code, candidate):
                changed = [_Rewriter().visit(copy.deepcopy(s)) for s in statements]
                new = _namesakes(_compile(changed, code.co_filename, flags), code)[place]
                if new.co_freevars == code.co_freevars:
                    return _with_runtime(new)
    if code.co_filename == "<string>":  # from exec, where Python 3.13 shows us the text of `-c`
        return "its source is not available"
    return "its source does not match the code that is loaded: the file may have been edited"


def _matches(loaded: CodeType, compiled: CodeType) -> bool:
    if any("@pytest_ar" in inner.co_names for inner in nested_code(loaded)):
        return loaded.co_name != "<lambda>"  # pytest has rewritten its asserts
    return loaded == compiled


@functools.lru_cache(maxsize=32)
def _parse(source: str, filename: str, flags: int) -> tuple[ast.Module, CodeType]:
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
    return tree, _compile(tree.body, filename, flags)


def _compile(statements: list[ast.stmt], filename: str, flags: int) -> CodeType:
    module = ast.fix_missing_locations(ast.Module(statements, []))
    with warnings.catch_warnings(action="ignore"):  # they were given when it was first compiled
        flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        return compile(module, filename, "exec", flags, dont_inherit=True)  # type: ignore[no-any-return]


def _first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))


def _namesakes(module: CodeType, code: CodeType) -> list[CodeType]:
    """There are several only for lambdas on one line."""
    place = (code.co_qualname, code.co_firstlineno)
    return [c for c in nested_code(module) if (c.co_qualname, c.co_firstlineno) == place]


def _with_runtime(code: CodeType) -> CodeType:
    constants = [
        _with_runtime(c) if type(c) is CodeType else runtime if _is_marker(c) else c
        for c in code.co_consts
    ]
    result = code.replace(co_consts=tuple(constants))
    _remember(result, None)  # functions that rewritten code defines are rewritten already
    return result


def _is_marker(constant: object) -> bool:
    return type(constant) is str and constant == _RUNTIME


def _runtime(name: str, where: ast.AST) -> ast.expr:
    marker = ast.copy_location(ast.Constant(_RUNTIME), where)
    return ast.copy_location(ast.Attribute(marker, name, ast.Load()), where)


def _call(name: str, where: ast.AST, *args: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(_runtime(name, where), list(args), []), where)


def _through(name: str, node: ast.expr) -> ast.expr:
    return node if isinstance(node, ast.Constant) else _call(name, node, node)


def _unpacks(target: ast.expr) -> bool:
    return isinstance(target, (ast.Tuple, ast.List))


def _pattern(target: ast.expr) -> ast.expr:
    def shape(node: Any) -> Any:
        if _unpacks(node):
            return tuple(map(shape, node.elts))
        return "*" if isinstance(node, ast.Starred) else None

    return ast.Constant(shape(target))


class _Rewriter(ast.NodeTransformer):
    """Variables keep the objects that they would hold. What *uses* a value goes to the runtime."""

    def generic_visit(self, node: Any) -> Any:
        # Annotations may be kept as text, and patterns are not expressions.
        kept = {
            f: getattr(node, f) for f in ("annotation", "returns", "pattern") if hasattr(node, f)
        }
        for field in kept:
            setattr(node, field, None)
        super().generic_visit(node)
        for field, value in kept.items():
            setattr(node, field, value)
        if isinstance(node, (ast.If, ast.While, ast.IfExp, ast.Assert)):
            if isinstance(node.test, (ast.Name, ast.Attribute)):
                node.test = _through("twin_or_self", node.test)
        elif isinstance(node, (ast.For, ast.comprehension)):
            node.iter = _through("iterable", node.iter)
            if _unpacks(node.target) and not getattr(node, "is_async", False):
                node.iter = _call("each_unpacked", node.iter, node.iter, _pattern(node.target))
        elif isinstance(node, ast.With):
            for item in node.items:
                item.context_expr = _through("managed", item.context_expr)
        elif isinstance(node, ast.BoolOp):
            node.values[:-1] = [
                _through("twin_or_self", v) if isinstance(v, (ast.Name, ast.Attribute)) else v
                for v in node.values[:-1]
            ]
        elif isinstance(node, (ast.FormattedValue, ast.YieldFrom)) or (
            isinstance(node, ast.Starred) and isinstance(node.ctx, ast.Load)
        ):
            node.value = _through("twin_or_self", node.value)
        elif isinstance(node, ast.Assign) and any(map(_unpacks, node.targets)):
            if len(node.targets) == 1:
                node.value = _call("unpacked", node.value, node.value, _pattern(node.targets[0]))
            else:
                node.value = _through("twin_or_self", node.value)
        return node

    def visit_Global(self, node: ast.Global) -> list[ast.stmt]:
        call = _call(
            "assigning_globals", node, _call("globals", node), *map(ast.Constant, node.names)
        )
        return [node, ast.copy_location(ast.Expr(call), node)]

    def visit_Call(self, node: ast.Call) -> ast.expr:
        # The callee is swapped, but called from here, so it sees the frame that it would have.
        self.generic_visit(node)
        node.func = _call("resolve", node, node.func)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.left, ast.Constant) and isinstance(node.right, ast.Constant):
            return node
        return _call(type(node.op).__name__, node, node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not) or isinstance(node.operand, ast.Constant):
            node.operand = _through("twin_or_self", node.operand)
            return node
        return _call(type(node.op).__name__, node, node.operand)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        # An array and its twin are one object to `is`. Other comparisons may look inside.
        way = (
            "twin_or_self"
            if all(isinstance(op, (ast.Is, ast.IsNot)) for op in node.ops)
            else "exposed"
        )
        node.left = _through(way, node.left)
        node.comparators = [_through(way, operand) for operand in node.comparators]
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if node.attr == "append" and isinstance(node.value, ast.Name):
            node.value = _call(
                "appended_to", node, node.value, _call("globals", node), ast.Constant(node.value.id)
            )
        if not isinstance(node.ctx, ast.Del):
            node.value = _through("owner", node.value)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            index = ast.Subscript(_runtime("index", node), node.slice, ast.Load())
            has_slices = any(
                isinstance(part, (ast.Slice, ast.Starred)) for part in ast.walk(node.slice)
            )
            return _call(
                "item",
                node,
                node.value,
                ast.copy_location(index, node) if has_slices else node.slice,
            )
        if isinstance(node.ctx, ast.Store):
            node.value = _through("target", node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        node.value = self.visit(node.value)
        target = node.target
        if isinstance(target, ast.Name):
            old = ast.copy_location(ast.Name(target.id, ast.Load()), target)
            new = _call(f"In{type(node.op).__name__}", node, old, node.value)
            return ast.copy_location(ast.Assign([target], new), node)
        # A stand-in for the container keeps the order of evaluation, and needs no temporaries.
        target.value = _call("Augmenting", target, self.visit(target.value))
        if isinstance(target, ast.Subscript):
            target.slice = self.visit(target.slice)
        return node
