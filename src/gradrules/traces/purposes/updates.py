"""What one turn of a loop assigns, and under which tests, however that is spelt."""

import ast
import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeGuard

from gradrules.traces.purposes.syntax import Statements, called

Arm = tuple[tuple[str, bool], ...]  # the text of each test on the way to it, and the answer


class Update(NamedTuple):
    """A variable gets a value. `a.b` and `a[0]` count as variables."""

    name: str
    value: ast.expr
    arm: Arm


def updates_in(block: Statements, arm: Arm, turn: ast.stmt) -> Iterator[Update]:
    for i, node in enumerate(block):
        if isinstance(node, (ast.With, ast.Try)):
            yield from updates_in(node.body, arm, turn)
        elif isinstance(node, ast.While):
            yield from updates_in(node.body, _with(arm, node.test, True), turn)
        elif isinstance(node, ast.If):
            for part in ast.walk(node.test):
                if isinstance(part, ast.NamedExpr):
                    yield from _assigned(part.target, part.value, arm)
            leaves = isinstance(node.body[-1], (ast.Return, ast.Continue))
            other = [*node.orelse, *block[i + 1 :]] if leaves else node.orelse
            if not isinstance(node.body[-1], ast.Break):
                yield from updates_in(node.body, _with(arm, node.test, True), turn)
            yield from updates_in(other, _with(arm, node.test, False), turn)
            if leaves:
                return
        elif isinstance(node, ast.Assign):
            for target in node.targets:
                yield from _assigned(target, node.value, arm)
        elif isinstance(node, ast.AnnAssign) and node.value:
            yield from _assigned(node.target, node.value, arm)
        elif isinstance(node, ast.AugAssign):
            for value, inner in _alternatives(node.value, arm):
                yield from _assigned(node.target, ast.BinOp(node.target, node.op, value), inner)
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            masks = [keyword.value for keyword in call.keywords if keyword.arg == "where"]
            if called(call) == "copyto" and len(call.args) == 2 and masks:
                yield from _assigned(call.args[0], call.args[1], _with(arm, masks[0], True))
        elif isinstance(node, ast.Return) and node.value and isinstance(turn, ast.FunctionDef):
            for value, inner in _alternatives(node.value, arm):
                if isinstance(value, ast.Call) and called(value) == turn.name:
                    names = [x.arg for x in turn.args.args if x.arg != "self"]
                    for name, given in zip(names, value.args, strict=False):
                        yield from _assigned(ast.Name(name), given, inner)


def _with(arm: Arm, test: ast.expr, answer: bool) -> Arm:
    return (*arm, (ast.unparse(test), answer))


def _alternatives(value: ast.expr, arm: Arm) -> list[tuple[ast.expr, Arm]]:
    if isinstance(value, ast.IfExp):
        test, first, second = value.test, value.body, value.orelse
    elif isinstance(value, ast.Call) and called(value) == "where" and len(value.args) == 3:
        test, first, second = value.args
    else:
        return [(value, arm)]
    return [
        *_alternatives(first, _with(arm, test, True)),
        *_alternatives(second, _with(arm, test, False)),
    ]


def _assigned(target: ast.expr, source: ast.expr, arm: Arm) -> Iterator[Update]:
    for value, inner in _alternatives(source, arm):
        if isinstance(target, ast.Tuple):
            parts = value.elts if isinstance(value, ast.Tuple) else [value] * len(target.elts)
            for each, part in zip(target.elts, parts, strict=False):
                yield from _assigned(each, part, inner)
        elif isinstance(target, ast.Subscript) and not variable(target):  # low[mask] = mid[mask]
            whole = value.value if isinstance(value, ast.Subscript) else value
            yield from _assigned(target.value, whole, _with(inner, target.slice, True))
        elif (name := variable(target)) and name != variable(value):
            if is_sum(value) and _is_margin(value.right) and variable(value.left) != name:
                value = value.left  # low = middle + 1e-6
            yield Update(name, value, inner)


def _is_margin(node: ast.expr) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, float) and node.value <= 1e-3
    return bool(re.fullmatch(r"tol\w*|eps(ilon)?|precision", ast.unparse(node).lower()))


def variable(node: ast.AST) -> str | None:
    is_item = isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)
    return ast.unparse(node) if is_item or isinstance(node, (ast.Name, ast.Attribute)) else None


@functools.lru_cache(maxsize=4096)
def reads(node: ast.AST) -> frozenset[str]:
    return frozenset(filter(None, map(variable, ast.walk(node))))


def is_sum(node: ast.AST) -> TypeGuard[ast.BinOp]:
    return isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Sub))


def derived(names: set[str], updates: Iterable[Update]) -> set[str]:
    pairs = [(update.name, reads(update.value)) for update in updates]
    while new := {name for name, read in pairs if read & names} - names:
        names = names | new
    return names
