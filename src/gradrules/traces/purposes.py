"""What the source around a comparison does with its answer. Without source, nothing is known."""

import ast
import functools
import linecache
import math
import re
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

Statements = list[ast.stmt]
Degrees = dict[str, float]  # in the tested value, by the text of an expression

_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_LENGTHS = {"abs", "absolute", "fabs", "norm", "sqrt", "hypot"}
_SIZES = _LENGTHS | {"sum", "max", "amax", "square"}
_PRODUCTS = {"dot", "vdot", "inner", "outer", "cross", "matmul", "multiply"}
_COUNTS = {"sum", "mean", "count_nonzero"}
_REPORTS = {"print", "debug", "info", "warn", "warning"}
_OF_FORM = re.compile(r".*_like|len|shape|ndim|size|dtype")
_ENDLESS = re.compile(r".*(series|taylor|poly).*|exp|expm1|log1p|sinh?|cosh?|tanh?")
_parsed: dict[str, tuple[list[str], ast.Module]] = {}  # by path


class Purpose(NamedTuple):
    """That of the comparisons on one line."""

    is_in_try: bool = False
    only_checks: bool = False  # the answer goes to an `assert` or an `if ...: raise`
    only_reports: bool = False  # it is printed or logged
    equated: tuple[str, ...] = ()  # the functions whose results are tested for equality
    # If it is a test against a tolerance:
    degree: float = 0  # that of the series which is used within the tolerance
    needs_all: bool = False  # it decides nothing until all elements are within it
    is_of_length: bool = False  # it tests `abs(u)` or a norm, and not a square


def purpose(frame: FrameType) -> Purpose:
    path = frame.f_code.co_filename
    lines = linecache.getlines(path, frame.f_globals)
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
    found = Purpose(equated=_equated(here))
    if not is_lambda:  # as in `assert gr.gradient(lambda x: ...)(0.0) == 1`
        tries = [outer for outer, _, _ in inside if isinstance(outer, ast.Try) and outer.handlers]
        found = found._replace(
            is_in_try=any(_covers(part, line) for outer in tries for part in outer.body),
            only_checks=_is_check(node) or (bool(starts) and _feeds(node, around[starts[-1]][0])),
            only_reports=_is_report(node),
        )
    tests = [x for x in here if isinstance(x, ast.Compare) and isinstance(x.ops[0], _ORDERINGS)]
    before = [statement for _, earlier, _ in inside for statement in earlier]
    in_loop = any(isinstance(outer, (ast.For, ast.While)) for outer, _, _ in inside)
    bands = [_Tolerance(test, before, [node, *after], in_loop) for test in tests]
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


def _called(node: ast.AST) -> str:
    """The last name of the function, if this is a call."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", None) or getattr(function, "attr", "")


def _operands(call: ast.Call) -> list[ast.expr]:
    """Its arguments, and then the object of a method or the module of a function."""
    return [*call.args, *([call.func.value] if isinstance(call.func, ast.Attribute) else [])]


def _is_check(node: ast.AST) -> bool:
    refuses = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise)
    return refuses or isinstance(node, ast.Assert)


def _feeds(node: ast.stmt, function: ast.stmt) -> bool:
    """Whether a statement sets a local variable that only checks read."""
    if not isinstance(node, ast.Assign) or [type(x) for x in node.targets] != [ast.Name]:
        return False
    name, parts = ast.unparse(node.targets[0]), list(ast.walk(function))
    if any(isinstance(x, (ast.Global, ast.Nonlocal)) and name in x.names for x in parts):
        return False
    checks = [x for x in parts if isinstance(x, (ast.If, ast.Assert)) and _is_check(x)]
    tested = {part for check in checks for part in ast.walk(check.test)}
    uses = [x for x in parts if isinstance(x, ast.Name) and x.id == name]
    reads = [x for x in uses if isinstance(x.ctx, ast.Load)]
    return bool(reads) and tested.issuperset(reads)


def _is_report(node: ast.stmt) -> bool:
    """Whether this is `print(...)` or the like, or `history.append(np.sum(w != 0))`."""
    if not isinstance(node, ast.Expr) or not isinstance(call := node.value, ast.Call):
        return False
    if _called(call) != "append":
        return _called(call) in _REPORTS
    count = call.args[0] if call.args else None
    while isinstance(count, ast.Call) and _called(count) in ("int", "float") and count.args:
        count = count.args[0]
    if not isinstance(count, ast.Call) or _called(count) not in _COUNTS:
        return False
    return _called(count) == "count_nonzero" or ast.Compare in map(type, _operands(count))


def _equated(nodes: Sequence[ast.expr]) -> tuple[str, ...]:
    tests = [
        node
        for node in nodes
        if _called(node) == "array_equal"
        or (isinstance(node, ast.Compare) and not isinstance(node.ops[0], _ORDERINGS))
    ]
    return tuple(map(_called, {part for test in tests for part in ast.walk(test)}))


class _Tolerance:
    """An ordering, read as `size < tolerance`, and the choices that are made by it."""

    def __init__(
        self, test: ast.Compare, before: Statements, onwards: Statements, in_loop: bool
    ) -> None:
        size = test.comparators[0] if len(test.ops) > 1 or _is_bound(test.left) else test.left
        is_less = isinstance(test.ops[0], (ast.Lt, ast.LtE))
        # Whether an expression is true within the band, or outside it.
        self._sides = {ast.unparse(test): len(test.ops) > 1 or is_less == (size is test.left)}
        self._in_loop = in_loop
        self.degree, self.is_reduced, self.is_mask = 0.0, False, False
        self._roots = _roots(size)
        for node in reversed(before):  # angle = norm(w)
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in self._roots:
                self._roots |= _roots(node.value)
                size = node.value if ast.unparse(node.targets[0]) == ast.unparse(size) else size
        self.is_of_length = _called(size) in _LENGTHS
        self._degrees: Degrees = {}
        self._run(before, self._degrees)
        for i, node in enumerate(onwards):
            for part in ast.walk(node):
                self._visit(part, onwards[i + 1 :] if part is node else [])
            self._run([node], self._degrees)

    def _side(self, node: ast.AST) -> bool | None:
        if isinstance(node, (ast.Name, ast.Compare)):
            return self._sides.get(ast.unparse(node))
        if isinstance(node, ast.UnaryOp):
            return None if (side := self._side(node.operand)) is None else not side
        parts: Sequence[ast.AST] = ()
        if isinstance(node, ast.BoolOp) or isinstance(getattr(node, "op", None), ast.BitAnd):
            parts = list(ast.iter_child_nodes(node))
        elif isinstance(node, ast.Call) and _called(node) in ("any", "all"):
            parts = _operands(node)
        return next((side for side in map(self._side, parts) if side is not None), None)

    def _visit(self, node: ast.AST, after: Statements) -> None:
        """Note what a choice takes within the band."""
        taken: Sequence[ast.AST] = ()
        if isinstance(node, ast.Assign):
            target = node.targets[0]
            if (side := self._side(node.value)) is not None:
                self._sides[ast.unparse(target)] = side
            elif (
                isinstance(target, ast.Subscript) and (side := self._side(target.slice)) is not None
            ):
                taken, self.is_mask = [node.value if side else target.value], True
        elif isinstance(node, ast.Call) and _called(node) == "where" and len(node.args) == 3:
            if (side := self._side(node.args[0])) is not None:
                taken, self.is_mask = [node.args[1 if side else 2]], True
        elif isinstance(node, ast.Call) and (side := self._side(node)) is not None:
            self.is_reduced |= side == (_called(node) == "all")
        elif isinstance(node, ast.IfExp) and (side := self._side(node.test)) is not None:
            taken = [node.body if side else node.orelse]
        elif isinstance(node, ast.If) and (side := self._side(node.test)) is not None:
            leaves = isinstance(node.body[-1], ast.Return)
            taken = node.body if side else node.orelse or (after if leaves else _targets(node.body))
            if self._in_loop and taken and isinstance(taken[-1], (ast.Return, ast.Break)):
                taken = ()  # the end of a search
        self.degree = max(self.degree, self._run(taken, dict(self._degrees)))

    def _run(self, nodes: Sequence[ast.AST], degrees: Degrees) -> float:
        """The highest degree that some code computes. Its variables are noted in `degrees`."""
        highest = 0.0
        for node in nodes:
            if isinstance(node, ast.stmt) and (_is_check(node) or _is_report(node)):
                continue
            value = getattr(node, "value", None) if isinstance(node, ast.stmt) else node
            highest = max(highest, degree := 0 if value is None else self._degree(value, degrees))
            for target in node.targets if isinstance(node, ast.Assign) else ():
                for name in target.elts if isinstance(target, ast.Tuple) else [target]:
                    degrees[ast.unparse(name)] = degree
        return highest

    def _degree(self, node: ast.AST, degrees: Degrees) -> float:
        if not isinstance(node, ast.expr) or isinstance(node, ast.Compare):
            return 0
        text = ast.unparse(node)
        if text in self._roots or text in degrees:
            return max(text in self._roots, degrees.get(text, 0))
        if _OF_FORM.fullmatch(name := _called(node) or getattr(node, "attr", "")):
            return 0
        parts = _operands(node) if isinstance(node, ast.Call) else list(ast.iter_child_nodes(node))
        each = [self._degree(part, degrees) for part in parts]
        if not any(each):
            return 0
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow):
            power = getattr(node.right, "value", None)
            return each[0] * power if isinstance(power, (int, float)) else math.inf
        if name in _PRODUCTS or isinstance(getattr(node, "op", None), (ast.Mult, ast.MatMult)):
            return (
                0 if any(isinstance(x, ast.Constant) and not x.value for x in parts) else sum(each)
            )
        if name in ("sqrt", "square"):
            return max(each) * (0.5 if name == "sqrt" else 2)
        return math.inf if _ENDLESS.fullmatch(name) else max(each)


def _targets(block: Statements) -> list[ast.expr]:
    return [target for node in block if isinstance(node, ast.Assign) for target in node.targets]


def _is_bound(node: ast.expr) -> bool:
    is_literal = isinstance(getattr(node, "operand", node), ast.Constant)
    return is_literal or bool(re.fullmatch(r"-?[\w.]*(tol|eps)\w*", ast.unparse(node).lower()))


def _roots(size: ast.expr) -> set[str]:
    """The texts of what is small if a size is: `u` for `abs(u)`, `u @ u` or `sqrt(sum(u**2))`."""
    if isinstance(size, ast.Call) and _called(size) in _SIZES | _PRODUCTS and _operands(size):
        return _roots(_operands(size)[0])
    if isinstance(size, ast.BinOp):
        left, right = ast.unparse(size.left), ast.unparse(size.right)
        if isinstance(size.op, ast.Pow) or left == right:
            return _roots(size.left)
        factors = [x for x in (size.left, size.right) if not isinstance(x, ast.Constant)]
        if isinstance(size.op, (ast.Mult, ast.Div)) and len(factors) == 1:
            return {ast.unparse(size)} | _roots(factors[0])
        if isinstance(size.op, ast.Sub):
            return {ast.unparse(size), ast.unparse(ast.BinOp(size.right, size.op, size.left))}
        terms = _roots(size.left) | _roots(size.right)
        if isinstance(size.op, ast.Add) and not terms & {left, right}:  # a sum of sizes
            return terms
    return {ast.unparse(size)}
