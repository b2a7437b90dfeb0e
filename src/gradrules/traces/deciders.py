"""Whose comparison a trace has met, and what its line does with the answer.

Built-in rules compare values as users do, and by the same operators, so only frames can tell.
"""

import ast
import functools
import linecache
from collections.abc import Iterator
from types import FrameType
from typing import Literal

from gradrules.arrays.objects import is_ordered_by_numpy
from gradrules.core.operation import Operation
from gradrules.errors import PACKAGE, RUNTIME, frame_package, is_ours, stack


def _ours(names: str) -> tuple[str, ...]:
    return tuple(f"{PACKAGE}.{name}" for name in names.split())


# These hand a comparison on, and make none of their own.
_HANDING_ON = (
    RUNTIME,
    *_ours("tracked core.builtin core.levels core.operation dispatch overdubbing"),
    *_ours("arrays.labelled arrays.methods arrays.mixed arrays.protocols"),
    *_ours("traces.deciders traces.dependence traces.dual traces.fingerprints"),
    *_ours("traces.tape traces.ties"),
)
_DERIVING = _ours("core.linear_maps traces.sweep traces.kinks")
(_MATH,) = _ours("rules.math")
Statements = list[ast.stmt]
_parsed: dict[str, tuple[list[str], ast.Module]] = {}  # by path


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def decider(op: Operation, is_scalar: bool) -> FrameType | None:
    """The frame that asked for a comparison, unless the answer is no concern of the user's.

    NumPy and pandas compare to check and sort out their arguments. So does SciPy with arrays, but
    it also has special cases of scalar parameters. And NumPy does order the user's object arrays.
    """
    own_form = getattr(op.composite, "__code__", None)
    for frame in stack():
        if not is_ours(frame):
            package = frame_package(frame)
            is_library = package in ("numpy", "pandas") or (package == "scipy" and not is_scalar)
            orders_objects = package == "numpy" and is_scalar and is_ordered_by_numpy()
            return None if is_library and not orders_objects else frame
        is_math_isclose = _module(frame) == _MATH and op.function.__name__ == "isclose"
        if not (_module(frame).startswith(_HANDING_ON) or frame.f_code is own_form):
            if not is_math_isclose:
                return None
    return None


def is_deriving() -> bool:
    """Whether a trace's present operation is part of a built-in rule of a higher one."""
    frames = stack()
    for frame in frames:
        if frame.f_code.co_name == "process":
            break
    for frame in frames:
        if not is_ours(frame):
            break
        if _module(frame) in _DERIVING:
            return True
    return False


def only_checks(frame: FrameType) -> bool:
    """Whether a comparison is in an `assert` or an `if ...: raise`, so that it picks no result."""
    if frame.f_code.co_name == "<lambda>":  # as in `assert gr.gradient(lambda x: ...)(0.0) == 1`
        return False
    return _purpose(_source(frame), frame.f_lineno) == "check"


def picks_a_series(frame: FrameType) -> bool:
    """Whether both branches go on with the tested variable, as in `if abs(x) < 1e-8: 1 + x / 2`."""
    return _purpose(_source(frame), frame.f_lineno) == "series"


def _source(frame: FrameType) -> ast.Module:
    path = frame.f_code.co_filename
    lines = linecache.getlines(path, frame.f_globals)
    known = _parsed.get(path)
    if known is None or (known[0] is not lines and known[0] != lines):
        try:
            tree = ast.parse("".join(lines))
        except (SyntaxError, ValueError):
            tree = ast.Module([], [])
        known = _parsed[path] = lines, tree
    return known[1]


@functools.lru_cache(maxsize=1024)
def _purpose(tree: ast.Module, line: int) -> Literal["check", "series"] | None:
    may_be_caught = False  # then a handler may turn the error into a result
    for node, before, after in _around(tree, line):
        if isinstance(node, ast.Try) and node.handlers:
            may_be_caught |= any(_covers(part, line) for part in node.body)
        refuses = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise)
        if isinstance(node, (ast.If, ast.Assert)) and _covers(node.test, line):
            if refuses or isinstance(node, ast.Assert):
                return None if may_be_caught else "check"
        for choice in [node] if hasattr(node, "body") else ast.walk(node):
            if isinstance(choice, (ast.If, ast.IfExp)) and _covers(choice.test, line):
                return "series" if _is_series(choice, before, after) else None
    return None


def _around(parent: ast.AST, line: int) -> Iterator[tuple[ast.stmt, Statements, Statements]]:
    """The statements around a line, outermost first, each with those before and after it."""
    for _, block in ast.iter_fields(parent):
        for i, node in enumerate(block if isinstance(block, list) else ()):
            if isinstance(node, ast.stmt) and _covers(node, line):
                yield node, block[:i], block[i + 1 :]
                yield from _around(node, line)
            elif isinstance(node, (ast.ExceptHandler, ast.match_case)):
                yield from _around(node, line)


def _covers(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _is_series(choice: ast.If | ast.IfExp, before: Statements, after: Statements) -> bool:
    if not isinstance(choice.test, ast.Compare) or len(names := _read_by(choice.test.left)) != 1:
        return False  # a memo or a search tests one value against another
    assignments = [node for node in before if isinstance(node, ast.Assign)]
    for node in reversed(assignments):  # angle = norm(w)
        if names & _assigned_by(node) and len(sources := _read_by(node.value)) == 1:
            names |= sources
    for node in assignments:  # k = skew(w)
        if names & _read_by(node.value):
            names |= _assigned_by(node)
    if isinstance(choice, ast.IfExp):
        return bool(names & _read_by(choice.body) and names & _read_by(choice.orelse))
    other = choice.orelse or (after if isinstance(choice.body[-1], ast.Return) else [])
    return bool(names & _read_by(*choice.body) and names & _read_by(*other))


def _assigned_by(node: ast.Assign) -> set[str]:
    return {target.id for target in node.targets if isinstance(target, ast.Name)}


def _read_by(*nodes: ast.AST) -> set[str]:
    """The variables that matter to some code, spelled with their subscripts and attributes."""
    found = set()
    for node in nodes:
        if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
            found |= {ast.unparse(node)} if isinstance(node.ctx, ast.Load) else set()
        elif isinstance(node, ast.Call):
            found |= _read_by(*node.args, *node.keywords)
        elif not _is_times_zero(node):
            found |= _read_by(*ast.iter_child_nodes(node))
    return found


def _is_times_zero(node: ast.AST) -> bool:
    if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Mult):
        return False
    return any(isinstance(x, ast.Constant) and x.value == 0 for x in (node.left, node.right))
