"""What the source around a comparison does with its answer. Without source, nothing is known."""

import ast
import functools
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from gradrules.core.source_text import source_lines
from gradrules.traces.purposes.brackets import steers_a_search
from gradrules.traces.purposes.syntax import Statements, called, is_check, is_report
from gradrules.traces.purposes.tolerances import Tolerance

_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_parsed: dict[str, tuple[list[str], ast.Module]] = {}  # by path


class Purpose(NamedTuple):
    """That of the comparisons on one line."""

    is_in_try: bool = False
    only_checks: bool = False  # the answer goes to an `assert` or an `if ...: raise`
    only_reports: bool = False  # it is printed or logged
    is_returned: bool = False  # its caller decides by it
    steers: bool = False  # it picks the next step of a search, such as bisection
    equated: tuple[str, ...] = ()  # the functions whose results are tested for equality
    # If it is a test against a tolerance:
    degree: float = 0  # that of the series which is used within the tolerance
    needs_all: bool = False  # it decides nothing until all elements are within it
    is_of_length: bool = False  # it tests `abs(u)` or a norm, and not a square


def purpose(frame: FrameType) -> Purpose:
    path = frame.f_code.co_filename
    lines = source_lines(frame.f_code, frame.f_globals)
    known = _parsed.get(path)
    if known is None or (known[0] is not lines and known[0] != lines):
        try:
            tree = ast.parse("".join(lines))
        except (SyntaxError, ValueError):
            tree = ast.Module([], [])
        known = _parsed[path] = lines, tree
    return _purpose(known[1], frame.f_lineno, frame.f_code.co_name == "<lambda>")


@functools.lru_cache(maxsize=1024)
def _purpose(tree: ast.Module, line: int, is_lambda: bool) -> Purpose:
    around = list(_around(tree, line))
    starts = [i for i, (x, _, _) in enumerate(around[:-1]) if isinstance(x, ast.FunctionDef)]
    if not (inside := around[starts[-1] + 1 :] if starts else around):
        return Purpose()
    node, _, after = inside[-1]
    head = node.test if isinstance(node, (ast.If, ast.While, ast.Assert)) else node
    here = [part for part in ast.walk(head) if isinstance(part, ast.expr) and _covers(part, line)]
    found = Purpose(equated=_equated(here), is_returned=is_lambda or isinstance(node, ast.Return))
    if not is_lambda:  # as in `assert gr.gradient(lambda x: ...)(0.0) == 1`
        tries = [outer for outer, _, _ in inside if isinstance(outer, ast.Try) and outer.handlers]
        found = found._replace(
            is_in_try=any(_covers(part, line) for outer in tries for part in outer.body),
            only_checks=is_check(node) or (bool(starts) and _feeds(node, around[starts[-1]][0])),
            only_reports=is_report(node),
            steers=steers_a_search(around[starts[-1] :] if starts else around),
        )
    tests = [x for x in here if isinstance(x, ast.Compare) and isinstance(x.ops[0], _ORDERINGS)]
    before = [statement for _, earlier, _ in inside for statement in earlier]
    in_loop = any(isinstance(outer, (ast.For, ast.While)) for outer, _, _ in inside)
    bands = [Tolerance(test, before, [node, *after], in_loop) for test in tests]
    return found._replace(
        degree=max((band.degree for band in bands), default=0),
        is_of_length=any(band.is_of_length for band in bands),
        needs_all=any(band.is_reduced and not band.is_mask for band in bands),
    )


def _around(parent: ast.AST, line: int) -> Iterator[tuple[ast.stmt, Statements, Statements]]:
    """The statements around a line, outermost first, each with those before and after it."""
    for _, block in ast.iter_fields(parent):
        for i, node in enumerate(block if isinstance(block, list) else ()):
            if isinstance(node, ast.stmt) and _covers(node, line):
                yield node, block[:i], block[i + 1 :]
                if not (isinstance(node, (ast.If, ast.While)) and _covers(node.test, line)):
                    yield from _around(node, line)
            elif isinstance(node, (ast.ExceptHandler, ast.match_case)):
                yield from _around(node, line)


def _covers(node: ast.stmt | ast.expr, line: int) -> bool:
    first = [*getattr(node, "decorator_list", ()), node][0]
    return first.lineno <= line <= (node.end_lineno or node.lineno)


def _feeds(node: ast.stmt, function: ast.stmt) -> bool:
    """Whether a statement sets a local variable that only checks read."""
    if not isinstance(node, ast.Assign) or [type(x) for x in node.targets] != [ast.Name]:
        return False
    name, parts = ast.unparse(node.targets[0]), list(ast.walk(function))
    if any(isinstance(x, (ast.Global, ast.Nonlocal)) and name in x.names for x in parts):
        return False
    checks = [x for x in parts if isinstance(x, (ast.If, ast.Assert)) and is_check(x)]
    tested = {part for check in checks for part in ast.walk(check.test)}
    uses = [x for x in parts if isinstance(x, ast.Name) and x.id == name]
    reads = [x for x in uses if isinstance(x.ctx, ast.Load)]
    return bool(reads) and tested.issuperset(reads)


def _equated(nodes: Sequence[ast.expr]) -> tuple[str, ...]:
    tests = [
        node
        for node in nodes
        if called(node) == "array_equal"
        or (isinstance(node, ast.Compare) and not isinstance(node.ops[0], _ORDERINGS))
    ]
    return tuple(map(called, {part for test in tests for part in ast.walk(test)}))
