"""The rewriting of a syntax tree, so that each use of a value goes through a helper."""

from __future__ import annotations

import ast
import pickle
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from gradrules.callstack import RUNTIME
from gradrules.core.levels import live_traces
from gradrules.overdubbing.scopes import is_local, is_outer, shared
from gradrules.tracked import TrackedScalar

H = TypeVar("H")
# Stands for the runtime until the code is compiled. As a constant, it needs no name in any scope.
MARKER = "\0gradrules runtime"
# Only a hashable object can be a constant of code. cloudpickle finds this one by its name.
runtime = sys.modules[RUNTIME] = ModuleType(RUNTIME)

# Where Python may call a special method of a value, without a call or an operator to show for it.
_IMPLICIT_USES: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((ast.If, ast.While, ast.IfExp, ast.Assert), ("test",)),
    **dict.fromkeys((ast.YieldFrom, ast.Await), ("value",)),
    **dict.fromkeys((ast.For, ast.AsyncFor), ("iter",)),
    ast.comprehension: ("iter", "ifs"),
    ast.withitem: ("context_expr",),
    ast.Match: ("subject",),
    ast.Raise: ("exc",),
    ast.Dict: ("keys",),
    ast.DictComp: ("key",),
    ast.Set: ("elts",),
    ast.SetComp: ("elt",),
    ast.Slice: ("lower", "upper", "step"),
    ast.ClassDef: ("bases",),
}
# A capture is offered the first kind once its test or its iterable is known, and the second before.
_BEGUN = (ast.If, ast.IfExp, ast.For)
_NOT_BEGUN = (ast.While, ast.ListComp, ast.Call, ast.Compare)
_RUNNING_OVER = ("range", "zip", "enumerate", "reversed")
_RUNNING_TEXT = ("eval", "exec", "compile")  # they need the caller's frame, so have no wrapper
_NO_LINE = 10_000_000
# The operators, by the names of their nodes, which their helpers have too. Each has the name of its
# special method.
ARITHMETIC = {
    **{"Add": "add", "Sub": "sub", "Mult": "mul", "MatMult": "matmul", "Div": "truediv"},
    **{"FloorDiv": "floordiv", "Mod": "mod", "Pow": "pow", "LShift": "lshift", "RShift": "rshift"},
    **{"BitAnd": "and", "BitOr": "or", "BitXor": "xor"},
}
COMPARISONS = {"Eq": "eq", "NotEq": "ne", "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge"}
UNARY = {"USub": "neg", "UAdd": "pos", "Invert": "invert", "Abs": "abs"}
# Calls by these names lead to no operator. If one is shadowed and does, what escapes is refused.
_NO_OPERATORS = set("math cmath np abs min max len range int float round".split())
# A block with one of these may outlast the check that no trace is live, or cannot be doubled.
_NEVER_IDLE = (
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.Global, ast.Nonlocal),
    *(ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith),
)


def in_runtime(helper: H, name: str = "") -> H:
    """Extension point: offer a helper to rewritten code, which calls it by name.

    Helpers rewrite the functions that they are given, so this module cannot import them.
    """
    setattr(runtime, name or helper.__name__, helper)  # type: ignore[attr-defined]
    return helper


in_runtime(globals)
in_runtime(type)
in_runtime(frozenset((float, int, np.float64, TrackedScalar)), "scalars")
in_runtime(live_traces, "live_traces")


def _runtime(name: str, where: ast.AST) -> ast.expr:
    marker = ast.copy_location(ast.Constant(MARKER), where)
    return ast.copy_location(ast.Attribute(marker, name, ast.Load()), where)


def _call(name: str, where: ast.AST, *args: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(_runtime(name, where), list(args), []), where)


def _through(name: str, node: Any) -> Any:
    is_plain = node is None or isinstance(node, (ast.Constant, ast.Starred))
    return node if is_plain else _call(name, node, node)


def _naming(*names: str) -> ast.expr:
    """A lambda that leads to these variables themselves. No lambda of the user's is on its line."""
    body = ast.Tuple([ast.Name(name, ast.Load()) for name in names], ast.Load())
    place = {"lineno": _NO_LINE, "end_lineno": _NO_LINE, "col_offset": 0, "end_col_offset": 0}
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), body, **place)


def _report(name: str, where: ast.AST, *args: ast.expr) -> ast.stmt:
    """A statement that tells `prepare` of something, if one is listening."""
    call = ast.copy_location(ast.Expr(_call(name, where, *args)), where)
    return ast.copy_location(ast.If(_runtime("readers", where), [call], []), where)


def _report_births(node: ast.AST, where: ast.AST) -> ast.expr:
    """The same for `born`, as an expression that is true."""
    call = _call("born", where, _naming(*shared(node)))
    return ast.copy_location(ast.IfExp(_runtime("readers", where), call, ast.Constant(True)), where)


def _report_stores(statement: ast.stmt, targets: Sequence[ast.expr]) -> list[ast.stmt]:
    nodes = [node for target in targets for node in ast.walk(target) if is_outer(node)]
    names = [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    return [_report("assigned", statement, _naming(*names))] if names else []


def _report_counting(node: ast.Assign | ast.AnnAssign) -> list[ast.stmt]:
    """For `n = n + 1` and `self.n = self.n + 1`."""
    match node:
        case ast.Assign([target], ast.BinOp(left, ast.Add(), ast.Constant(int()))):
            if ast.unparse(target) != ast.unparse(left):
                return []
            match target:
                case ast.Name(name) if is_outer(target):
                    return [_report("updating_variable", node, _naming(name), ast.Constant(True))]
                case ast.Attribute(ast.Name() as owner, name) if not name.startswith("__"):
                    given = _loaded(owner), ast.Constant(name)
                    return [_report("counting", node, *given)]
    return []


def _loaded(node: ast.Name) -> ast.expr:
    if not is_outer(node):
        return node
    name = ast.copy_location(ast.Name(node.id, ast.Load()), node)
    call = _call("variable", node, name, _naming(node.id))
    return ast.copy_location(ast.IfExp(_runtime("readers", node), call, name), node)


def _if_prepared(where: ast.AST, value: ast.expr, otherwise: bool | None) -> ast.expr:
    choice = ast.IfExp(_runtime("readers", where), value, ast.Constant(otherwise))
    return ast.copy_location(choice, where)


def _hook(name: str, node: Any, value: ast.expr, *more: ast.expr) -> ast.expr:
    names = _if_prepared(value, _naming(*node.site_names), None)
    return _call(name, value, value, ast.Constant(node.site_key), names, *more)


def _after_capture(node: Any) -> list[ast.stmt]:
    leaving = ast.copy_location(ast.Return(_call("outcome", node)), node)
    after = ast.If(_call("has_returned", node), [leaving], []) if node.may_return else ast.Pass()
    return [ast.copy_location(after, node)]


def _with_hook(node: Any) -> None:
    """Hand the first value of a loop or a branch to `capture`, which may do all the rest."""
    if type(node) in (ast.FunctionDef, ast.Lambda):  # so that its code leads to its source
        key = _if_prepared(node, ast.Constant(node.site_key), True)
        if isinstance(node, ast.Lambda):
            node.body = ast.copy_location(ast.BoolOp(ast.And(), [key, node.body]), node.body)
        else:
            node.body.insert(int(ast.get_docstring(node, clean=False) is not None), ast.Expr(key))
    elif isinstance(node, ast.BoolOp):
        operands = enumerate(node.values[:-1])
        node.values[:-1] = [_hook("operand", node, value, ast.Constant(i)) for i, value in operands]
    elif type(node) in _BEGUN:
        was_captured = _if_prepared(node, _call("was_captured", node), False)
        if isinstance(node, ast.For):
            node.iter = _hook("looping", node, _deferred(node.iter))
        else:
            node.test = _hook("branching", node, node.test)
        if isinstance(node, ast.IfExp):
            node.orelse = ast.IfExp(was_captured, _call("outcome", node), node.orelse)
            ast.copy_location(node.orelse, node)
        else:
            choice = ast.If(was_captured, _after_capture(node), node.orelse)
            node.orelse = [ast.copy_location(choice, node)]


def _deferred(node: ast.expr) -> ast.expr:
    """A rewritten `zip(...)` or the like, which will be called only if the loop is not captured."""
    match node:
        case ast.Call(ast.Call(ast.Attribute(attr="resolve") as resolving, [callee])):
            if getattr(getattr(callee, "orelse", callee), "id", None) in _RUNNING_OVER:
                resolving.attr = "deferring"
                node.args = list(map(_deferred, node.args))
    return node


def _offered(node: Any, rewritten: Any) -> Any:
    """A site that `capture` is given before any of it has run."""
    call = _call("captures", node, ast.Constant(node.site_key), _naming(*node.site_names))
    is_captured = _if_prepared(node, call, False)
    if isinstance(node, ast.stmt):
        return ast.copy_location(ast.If(is_captured, _after_capture(node), [rewritten]), node)
    return ast.copy_location(ast.IfExp(is_captured, _call("outcome", node), rewritten), node)


def _unpacks(target: ast.expr) -> bool:
    return isinstance(target, (ast.Tuple, ast.List))


def _pattern(target: ast.expr) -> ast.expr:
    def shape(node: Any) -> Any:
        if _unpacks(node):
            return tuple(map(shape, node.elts))
        return "*" if isinstance(node, ast.Starred) else None

    return ast.Constant(shape(target))


def _formula_names(node: ast.expr) -> list[str] | None:
    """Those of an expression of nothing but names, numbers and binary operators."""
    if isinstance(node, ast.BinOp):
        right = _formula_names(node.right)
        left = None if right is None else _formula_names(node.left)
        return None if left is None or right is None else left + right
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return []
    return [node.id] if isinstance(node, ast.Name) else None


def _with_helpers(node: ast.expr) -> ast.expr:
    if not isinstance(node, ast.BinOp):
        return _loaded(node) if isinstance(node, ast.Name) else node
    return _call(type(node.op).__name__, node, _with_helpers(node.left), _with_helpers(node.right))


class _Expressions(ast.NodeTransformer):
    """Leaves annotations, which may be kept as text, and patterns, which are not expressions."""

    def generic_visit(self, node: Any) -> Any:
        fields = [f for f in ("annotation", "returns", "pattern") if f in node._fields]
        kept = {field: getattr(node, field, None) for field in fields}
        for field in kept:
            setattr(node, field, None)
        super().generic_visit(node)
        for field, value in kept.items():
            setattr(node, field, value)
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        # The callee is swapped, but called from here, so it sees the frame that it would have.
        runs_text = isinstance(node.func, ast.Name) and node.func.id in _RUNNING_TEXT
        self.generic_visit(node)
        if runs_text and node.args:
            node.args[0] = _through("check_parsed", node.args[0])
        node.func = _call("resolve", node, node.func)
        return node


class _Idle(_Expressions):
    """For while no trace is live. Only a call can begin one."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        callee = node.func.value if isinstance(node.func, ast.Attribute) else node.func
        if isinstance(callee, ast.Name) and callee.id in _NO_OPERATORS:
            return self.generic_visit(node)  # type: ignore[no-any-return]
        return super().visit_Call(node)

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        return Rewriter(idle=False).visit(node)  # it may run later


class Rewriter(_Expressions):
    """Variables keep the objects that they would hold. What *uses* a value goes to the runtime."""

    def __init__(self, idle: bool) -> None:
        self._idle = idle

    def _doubled(self, block: list[ast.stmt]) -> ast.stmt | None:
        """`if live_traces: rewritten block, else: idle block`, where that is wanted and safe."""
        if not self._idle or any(isinstance(n, _NEVER_IDLE) for s in block for n in ast.walk(s)):
            return None
        idle = [_Idle().visit(statement) for statement in pickle.loads(pickle.dumps(block))]
        live = Rewriter(idle=False).visit(ast.Module(list(block), [])).body
        return ast.copy_location(ast.If(_runtime("live_traces", block[0]), live, idle), block[0])

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return _loaded(node) if isinstance(node.ctx, ast.Load) else node

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> list[ast.stmt]:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        reports = _report_stores(node, targets)
        return [*_report_counting(node), self.generic_visit(node), *reports]

    visit_AnnAssign = visit_Assign

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        if node.module == "__future__":
            return [node]
        texts = ["." * node.level + (node.module or ""), *[alias.name for alias in node.names]]
        return [node, _report("imported", node, _call("globals", node), *map(ast.Constant, texts))]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        start = int(ast.get_docstring(node, clean=False) is not None)
        if (doubled := node.body[start:] and self._doubled(node.body[start:])) is None:
            return self.generic_visit(node)
        node.body = node.body[:start]
        self.generic_visit(node)
        node.body += [doubled] if doubled else []
        return node

    def visit_For(self, node: ast.stmt) -> Any:
        return self._doubled([node]) or self.generic_visit(node)

    visit_While = visit_For

    def visit(self, node: ast.AST) -> Any:
        new = super().visit(node)
        is_doubled = isinstance(node, ast.While) and new is not node  # and offered in there
        if hasattr(node, "site_key") and isinstance(node, _NOT_BEGUN) and not is_doubled:
            return _offered(node, new)
        return new

    def generic_visit(self, node: Any) -> Any:
        super().generic_visit(node)
        has_site = hasattr(node, "site_key")
        is_hooked = has_site and type(node) in _BEGUN  # then the hook makes that use
        for field in () if is_hooked else _IMPLICIT_USES.get(type(node), ()):
            way = {"iter": "iterable", "test": "tested", "ifs": "tested"}.get(field, "used")
            if type(value := getattr(node, field)) is list:
                setattr(node, field, [_through(way, part) for part in value])
            else:
                setattr(node, field, _through(way, value))
        if has_site:
            _with_hook(node)
        if shared(node):
            self._with_births(node)
        if isinstance(node, (ast.For, ast.comprehension)):
            if _unpacks(node.target) and not getattr(node, "is_async", False):
                node.iter = _call("each_unpacked", node.iter, node.iter, _pattern(node.target))
        elif isinstance(node, ast.FormattedValue):
            node.value = _through("shown", node.value)
        elif isinstance(node, ast.BoolOp) and has_site:
            return _call("junction", node, node)
        elif isinstance(node, ast.BoolOp):
            node.values[:-1] = [_through("tested", value) for value in node.values[:-1]]
        elif isinstance(node, ast.Starred) and isinstance(node.ctx, ast.Load):
            node.value = _through("iterable", node.value)
        elif isinstance(node, ast.keyword) and node.arg in (None, "metaclass"):
            node.value = _through("used", _through("handed", node.value))
        elif isinstance(node, ast.Match):
            node.subject = _call("matched", node, node.subject)
        elif isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            node.values = [
                v if key else _through("used", _through("handed", v)) for key, v in pairs
            ]
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            node.decorator_list = [_through("resolve", d) for d in node.decorator_list]
        elif isinstance(node, ast.Assign) and any(map(_unpacks, node.targets)):
            if len(node.targets) == 1:
                node.value = _call("unpacked", node.value, node.value, _pattern(node.targets[0]))
            else:
                node.value = _through("used", node.value)
        return node

    def _with_births(self, node: Any) -> None:
        if isinstance(node, ast.comprehension):
            node.ifs.insert(0, _report_births(node, node.iter))
        elif isinstance(node, ast.Lambda):
            both = ast.BoolOp(ast.And(), [_report_births(node, node.body), node.body])
            node.body = ast.copy_location(both, node.body)
        else:
            start = int(ast.get_docstring(node, clean=False) is not None)
            node.body.insert(start, ast.Expr(_report_births(node, node)))

    def visit_Global(self, node: ast.Global) -> list[ast.stmt]:
        names = map(ast.Constant, node.names)
        call = _call("assigning_globals", node, _call("globals", node), *names)
        report = _report("declaring", node, _naming(*node.names))
        return [node, ast.copy_location(ast.Expr(call), node), report]

    def visit_Nonlocal(self, node: ast.Nonlocal) -> list[ast.stmt]:
        call = _call("assigning_cells", node, _naming(*node.names))
        report = _report("declaring", node, _naming(*node.names))
        return [node, ast.copy_location(ast.Expr(call), node), report]

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        names = _formula_names(node)
        if names is None or not any(isinstance(n, ast.BinOp) for n in (node.left, node.right)):
            self.generic_visit(node)
            return _call(type(node.op).__name__, node, node.left, node.right)
        # One look at the types of its names is quicker than a helper for each operator.
        tests: list[ast.expr] = [
            ast.Compare(
                _call("type", node, ast.Name(name, ast.Load())),
                [ast.In()],
                [_runtime("scalars", node)],
            )
            for name in dict.fromkeys(names)
        ]
        if any(map(is_outer, ast.walk(node))):
            tests.insert(0, ast.UnaryOp(ast.Not(), _runtime("readers", node)))
        test = ast.BoolOp(ast.And(), [*tests, ast.Constant(True), ast.Constant(True)])
        return ast.copy_location(ast.IfExp(test, node, _with_helpers(node)), node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.operand, ast.Constant):
            return node
        name = "negation" if isinstance(node.op, ast.Not) else type(node.op).__name__
        return _call(name, node, node.operand)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if len(node.ops) == 1 and type(node.ops[0]).__name__ in COMPARISONS:
            return _call(type(node.ops[0]).__name__, node, node.left, *node.comparators)
        if len(node.ops) == 1 and isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            if getattr(node.comparators[0], "value", node) is None:
                return node
            same = _call("is_same", node, node.left, *node.comparators)
            is_not = isinstance(node.ops[0], ast.IsNot)
            return ast.copy_location(ast.UnaryOp(ast.Not(), same), node) if is_not else same
        node.left = _through("used", _through("handed", node.left))
        search = "searched_itself" if node.ops[1:] else "searched"
        node.comparators = [
            _through(search if isinstance(op, (ast.In, ast.NotIn)) else "used", operand)
            for op, operand in zip(node.ops, node.comparators, strict=True)
        ]
        return node

    def visit_Try(self, node: ast.Try) -> Any:
        """Code may tell a float from an array by the attributes that it lacks."""
        caught = [ast.unparse(each.type) if each.type else "Exception" for each in node.handlers]
        if any("AttributeError" in name or name.endswith("Exception") for name in caught):
            for part in ast.walk(ast.Module(node.body, [])):
                if isinstance(part, ast.Attribute):
                    vars(part)["is_probe"] = True
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        match node:
            case ast.Attribute(ast.Name(name) as owner, "shape", ast.Store()) if is_local(owner):
                node.value = _call("to_reshape", node, _naming(name))
                return node
        self.generic_visit(node)
        if hasattr(node, "is_probe") and isinstance(node.ctx, ast.Load):
            node.value = _call("probed", node, node.value, ast.Constant(node.attr))
        way = "changed_owner" if isinstance(node.ctx, ast.Store) else "owner"
        node.value = _through("used" if isinstance(node.ctx, ast.Del) else way, node.value)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            way = "target" if isinstance(node.ctx, ast.Store) else "used"
            node.value = _through(way, node.value)
            return node
        index = node.slice
        parts = index.elts if isinstance(index, ast.Tuple) else [index]
        if any(isinstance(part, (ast.Slice, ast.Starred)) for part in parts):
            index = ast.Subscript(_runtime("index", node), index, ast.Load())
        return _call("item", node, node.value, ast.copy_location(index, node))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt | list[ast.stmt]:
        is_integer = isinstance(node.value, ast.Constant) and type(node.value.value) is int
        counts = ast.Constant(is_integer and isinstance(node.op, (ast.Add, ast.Sub)))
        node.value = self.visit(node.value)
        target = node.target
        if isinstance(target, ast.Name):
            old: ast.expr = ast.copy_location(ast.Name(target.id, ast.Load()), target)
            old = _loaded(target) if is_outer(target) else old
            new = _call(f"In{type(node.op).__name__}", node, old, node.value)
            assignment = ast.copy_location(ast.Assign([target], new), node)
            if not is_outer(target):
                return assignment
            report = _report("updating_variable", node, _naming(target.id), counts)
            return [report, assignment, *_report_stores(node, [target])]
        # A wrapper of the container keeps the order of evaluation, and needs no temporaries.
        target.value = _call("Augmenting", target, self.visit(target.value), counts)
        if isinstance(target, ast.Subscript):
            target.slice = self.visit(target.slice)
        return node
