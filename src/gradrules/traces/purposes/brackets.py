"""Recognising a search whose steps are chosen by comparisons alone, as those of bisection are.

Its points never take the derivative of what is compared, so its result has not the solution's. By
values it cannot be told from a look-up in a table, but the source tells: the search narrows a
bracket of floats, by arithmetic on that bracket alone.
"""

import ast
import builtins
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeGuard

from gradrules.traces.purposes.syntax import Statements, called

_LOOPS = (ast.For, ast.While)
_MEANS = {"sqrt", "mean", "average", "float", "exp", "log", "log2", "log10"}
_SIGNS = {"sign", "signbit", "heaviside", "copysign"}
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow)
_SOLVERS = re.compile(r"newton|fsolve|root(_scalar)?|brent[qh]?|minimize(_scalar)?")

Arm = tuple[tuple[str, bool], ...]  # the text of each test on the way to it, and the answer


class Update(NamedTuple):
    """A variable gets a value. `a.b` and `a[0]` count as variables."""

    name: str
    value: ast.expr
    arm: Arm


def steers_a_search(around: Sequence[tuple[ast.stmt, Statements, Statements]]) -> bool:
    """For the last of these nested statements, each given with those before and after it."""
    node, _, following = around[-1]
    loops = [i for i, (outer, _, _) in enumerate(around[:-1]) if isinstance(outer, _LOOPS)]
    turn = around[loops[-1] if loops else 0][0]  # with no loop, a function may call itself
    if not isinstance(turn, (*_LOOPS, ast.FunctionDef)):
        return False
    updates = list(_updates(turn.body, (), turn))
    ends = _ends(updates)
    if _is_line_search(turn, _derived(ends, updates)):
        return False
    steered = ends or _walkers(node, updates, turn)
    # The answer may be kept in a variable, or the other arm may follow a `return`.
    answers = {update.name for update in _updates([node], (), turn) if not update.arm}
    choices = [node, *[later for later in following if answers & _reads(later)]]
    if not any(update.arm and update.name in steered for update in _updates(choices, (), turn)):
        steered = _followers(node, updates, turn)
    if not steered:
        return False
    after = [x for _, _, rest in around[: loops[-1] + 1] for x in rest] if loops else []
    functions = (ast.FunctionDef, ast.ClassDef)
    after = [x for x in after if not isinstance(x, functions)]
    return not _is_polished(node, steered, updates, after)


def _updates(block: Statements, arm: Arm, turn: ast.stmt) -> Iterator[Update]:
    for i, node in enumerate(block):
        if isinstance(node, (ast.With, ast.Try)):
            yield from _updates(node.body, arm, turn)
        elif isinstance(node, ast.While):
            yield from _updates(node.body, _with(arm, node.test, True), turn)
        elif isinstance(node, ast.If):
            for part in ast.walk(node.test):
                if isinstance(part, ast.NamedExpr):
                    yield from _assigned(part.target, part.value, arm)
            leaves = isinstance(node.body[-1], (ast.Return, ast.Continue))
            other = [*node.orelse, *block[i + 1 :]] if leaves else node.orelse
            if not isinstance(node.body[-1], ast.Break):
                yield from _updates(node.body, _with(arm, node.test, True), turn)
            yield from _updates(other, _with(arm, node.test, False), turn)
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
        elif isinstance(target, ast.Subscript) and not _variable(target):  # low[mask] = mid[mask]
            whole = value.value if isinstance(value, ast.Subscript) else value
            yield from _assigned(target.value, whole, _with(inner, target.slice, True))
        elif (name := _variable(target)) and name != _variable(value):
            if _is_sum(value) and _is_margin(value.right) and _variable(value.left) != name:
                value = value.left  # low = middle + 1e-6
            yield Update(name, value, inner)


def _is_margin(node: ast.expr) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, float) and node.value <= 1e-3
    return bool(re.fullmatch(r"tol\w*|eps(ilon)?|precision", ast.unparse(node).lower()))


def _variable(node: ast.AST) -> str | None:
    is_item = isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)
    return ast.unparse(node) if is_item or isinstance(node, (ast.Name, ast.Attribute)) else None


def _reads(node: ast.AST) -> set[str]:
    return set(filter(None, map(_variable, ast.walk(node))))


def _sources(name: str, updates: Sequence[Update]) -> set[str]:
    """The variables that one is computed from, or none unless that is by plain arithmetic."""
    assigned = {update.name for update in updates}
    changing = {update.name for update in updates if _reads(update.value) & assigned}
    found, waiting = {name}, [name]
    while waiting:
        name = waiting.pop()
        for value in [update.value for update in updates if update.name == name]:
            if not _is_plain(value, changing):
                return set()
            waiting += _reads(value) - found
            found |= _reads(value)
    return found


def _is_plain(node: ast.expr, changing: set[str]) -> bool:
    """An index is not, since it is rounded. Nor is a Newton step, which divides by a slope.

    Nor is a residual, which adds something fixed to what changes, and so passes a derivative on.
    """
    if isinstance(node, ast.BinOp):
        parts = [node.left, node.right]
        left, right = (bool(_reads(x) & changing) for x in parts)
        if (isinstance(node.op, ast.Div) and right) or (_is_sum(node) and left != right):
            return False
        return isinstance(node.op, _ARITHMETIC) and all(_is_plain(x, changing) for x in parts)
    if isinstance(node, ast.Call):
        return called(node) in _MEANS and all(_is_plain(x, changing) for x in node.args)
    if isinstance(node, (ast.List, ast.Tuple)):
        return all(_is_plain(x, changing) for x in node.elts)
    if isinstance(node, ast.UnaryOp):
        return _is_plain(node.operand, changing)
    return isinstance(node, ast.Constant) or _variable(node) is not None


def _is_sum(node: ast.AST) -> TypeGuard[ast.BinOp]:
    return isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Sub))


def _ends(updates: Sequence[Update]) -> set[str]:
    """Two variables that different arms move to a point which is computed from both."""
    moves = [update for update in updates if update.arm]
    texts = [ast.unparse(x.value) for x in moves if x.name in _reads(x.value)]
    copies = [x for x in moves if _variable(x.value) or texts.count(ast.unparse(x.value)) > 1]
    arms = {x.name: {y.arm for y in copies if y.name == x.name} for x in copies}
    sources = {name: _sources(name, updates) for name in arms}
    for a, b in itertools.combinations(arms, 2):
        if a in sources[b] and b in sources[a] and arms[a].isdisjoint(arms[b]):
            is_computed = [x.name in sources[a] and not _variable(x.value) for x in updates]
            if any(is_computed):  # and not merely swapped
                return {a, b}
    return set()


def _is_line_search(turn: ast.stmt, points: set[str]) -> bool:
    """Whether it accepts a point that passes `f < f0 + c * t * slope` and then an unlike test.

    A wide range of points meets these conditions of Wolfe's, so it closes in on no solution.
    """
    for choice in [x for x in ast.walk(turn) if isinstance(x, ast.If)]:
        sides, others = _compared([choice.test]), _compared(choice.orelse)
        rest = [part for statement in choice.orelse for part in ast.walk(statement)]
        moving = [side for side in sides if _reads(side) & points]
        if others and any(isinstance(x, (ast.Break, ast.Return)) for x in rest):
            are_unlike = set(map(ast.unparse, sides)).isdisjoint(map(ast.unparse, others))
            terms = [x.right for x in moving if _is_sum(x) and _reads(x.right) & points]
            if are_unlike and moving[1:] and any(ast.unparse(x).count(" * ") > 1 for x in terms):
                return True
    return False


def _compared(nodes: Sequence[ast.AST]) -> list[ast.expr]:
    tests = [x for node in nodes for x in ast.walk(node) if isinstance(x, ast.Compare)]
    return [side for test in tests for side in (test.left, *test.comparators)]


def _walkers(node: ast.stmt, updates: Sequence[Update], turn: ast.stmt) -> set[str]:
    """The variables that move by a shrinking step, as the tests on them direct.

    The step shrinks in each turn, or else in some arm of a loop that runs until it is small.
    """
    until = _reads(turn.test) if isinstance(turn, ast.While) else set()
    last = until & {x.name for x in updates if x.arm} - {x.name for x in updates if not _shrinks(x)}
    steps = last or {x.name for x in updates if not x.arm and _shrinks(x)}
    moves = [x for x in updates if (x.name not in until if last else x.arm)]
    carried = {x.name for x in moves if _reads(x.value) & _derived({x.name}, updates)} - steps
    found = {name for name in carried if steps & _sources(name, updates)}
    # `if x > step: x -= step` only reduces a range, and what is left keeps its derivative.
    if len(found) == 1 and set(map(_variable, _compared([node]))) == found | steps:
        return set()
    return set() if all(_is_total(name, updates, turn) for name in found) else found | last


def _is_total(name: str, updates: Sequence[Update], turn: ast.stmt) -> bool:
    """Whether a local variable is read only to be added to, so that it steers nothing."""
    own = {part for x in updates if x.name == name for part in ast.walk(x.value)}
    uses = [x for x in ast.walk(turn) if isinstance(x, ast.Name) and x.id == name]
    calls = [x.func for x in ast.walk(turn) if isinstance(x, ast.Call)]
    if any(isinstance(x, ast.Name) and not hasattr(builtins, x.id) for x in calls):
        return False  # a closure may read it
    return bool(uses) and own.issuperset(x for x in uses if isinstance(x.ctx, ast.Load))


def _followers(node: ast.stmt, updates: Sequence[Update], turn: ast.stmt) -> set[str]:
    """The variables that move by a halved step, times a sign that a statement takes from them."""
    steps = {update.name for update in updates if not update.arm and _shrinks(update)}
    changing = {update.name for update in updates}
    own = list(_updates([node], (), turn))
    directions = {x.name for x in own if changing.isdisjoint(_sizes(x.value))}
    tested = {name for part in ast.walk(node) if _is_sign(part) for name in _reads(part)}
    found = set()
    for name, value, _ in updates:
        if _is_sum(value):
            sizes = _sizes(value.right) & changing
            is_directed = sizes & directions or any(x.name == name and not x.arm for x in own)
            if _variable(value.left) == name and sizes & steps and sizes <= steps | directions:
                if is_directed and tested & _derived({name}, updates):
                    found.add(name)
    return found


def _is_sign(node: ast.AST) -> bool:
    return isinstance(node, ast.Compare) or called(node) in _SIGNS


def _sizes(node: ast.AST) -> set[str]:
    """The variables that an expression reads for more than a sign."""
    if isinstance(node, ast.Call) and called(node) == "copysign" and node.args:
        return _sizes(node.args[0])
    parts = () if _is_sign(node) else ast.iter_child_nodes(node)
    return set(filter(None, [_variable(node)])).union(*map(_sizes, parts))


def _shrinks(update: Update) -> bool:
    """Whether a variable becomes half of itself or less, by a number in the source."""
    name, text = re.escape(update.name), ast.unparse(update.value).replace("-", "")
    if match := re.fullmatch(rf"{name} / ([\d.]+)", text):
        return float(match[1]) >= 2
    match = re.fullmatch(rf"{name} \* ([\d.]+)|([\d.]+) \* {name}", text)
    return match is not None and float(match[1] or match[2]) <= 0.5


def _is_polished(
    test: ast.stmt, steered: set[str], updates: Sequence[Update], after: Statements
) -> bool:
    """Whether the result gets its derivative from a solver, a Newton step or an interpolation."""
    nodes = [part for statement in after for part in ast.walk(statement)]
    later = [x for node in nodes if isinstance(node, ast.stmt) for x in _updates([node], (), node)]
    both = [*updates, *later]
    results = _derived(steered, both)
    for call in [x for x in nodes if isinstance(x, ast.Call) and _SOLVERS.fullmatch(called(x))]:
        starts = [*call.args[1:], *[x.value for x in call.keywords if x.arg != "args"]]
        if any(_reads(start) & results for start in starts):
            return True
    givens = _givens(test, updates) - results
    residuals = {x.name for x in both if _has_residual(x.value, givens, results)}
    residuals |= {x.name for x in both if not _is_sum(x.value) and _reads(x.value) & residuals}
    # Each is a residual over something that the result gives too.
    quotients = [
        x
        for x in nodes
        if isinstance(x, ast.BinOp) and isinstance(x.op, ast.Div) and _reads(x.right) & results
        if _reads(x.left) & residuals or _has_residual(x.left, givens, results)
    ]
    for x in quotients:  # an interpolation: `... / (above - below)`, or `(a - low) / (high - low)`
        if _is_difference(x.right) and (ends := _terms(x.right)) <= results:
            is_share = _is_difference(x.left) and _terms(x.left) & ends and _terms(x.left) & givens
            if is_share or ends <= residuals:
                return True
    steps = {x.name for x in later if any(part in quotients for part in ast.walk(x.value))}
    return any(
        _reads(x.right) & steps or any(part in quotients for part in ast.walk(x.right))
        for x in [*nodes, *[update.value for update in later]]
        if _is_sum(x) and _variable(x.left) in results
    )


def _givens(test: ast.stmt, updates: Sequence[Update]) -> set[str]:
    """The names that a test is computed from, among which are those that state the problem."""
    names = _reads(getattr(test, "test", test))
    while new := {n for x in updates if x.name in names for n in _reads(x.value)} - names:
        names |= new
    return names - {"np", "numpy", "math"}


def _has_residual(node: ast.expr, givens: set[str], results: set[str]) -> bool:
    """Whether a difference or a call in it puts the result back into the problem."""
    parts = [x for x in ast.walk(node) if called(x) in givens or _is_difference(x)]
    return any(_reads(x) & givens and _reads(x) & results for x in parts)


def _terms(difference: ast.BinOp) -> set[str]:
    return {ast.unparse(difference.left), ast.unparse(difference.right)}


def _is_difference(node: ast.AST) -> TypeGuard[ast.BinOp]:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub)


def _derived(names: set[str], updates: Iterable[Update]) -> set[str]:
    reads = [(update.name, _reads(update.value)) for update in updates]
    while new := {name for name, read in reads if read & names} - names:
        names = names | new
    return names
