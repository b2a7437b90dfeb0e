"""Recognising a search whose steps are chosen by comparisons alone, as those of bisection are.

Its points never take the derivative of what is compared, so its result has not the solution's. By
values it cannot be told from a look-up in a table, but the source tells: the search narrows a
bracket of floats, by arithmetic on that bracket alone.
"""

import ast
import builtins
import functools
import itertools
import re
from collections.abc import Sequence

from gradrules.traces.purposes.polishing import is_polished
from gradrules.traces.purposes.syntax import Statements, called
from gradrules.traces.purposes.updates import Update, derived, is_sum, reads, updates_in, variable

_LOOPS = (ast.For, ast.While)
_MEANS = {"sqrt", "mean", "average", "float", "exp", "log", "log2", "log10"}
_SIGNS = {"sign", "signbit", "heaviside", "copysign"}
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow)


def steers_a_search(around: Sequence[tuple[ast.stmt, Statements, Statements]]) -> bool:
    """For the last of these nested statements, each given with those before and after it."""
    node, _, following = around[-1]
    loops = [i for i, (outer, _, _) in enumerate(around[:-1]) if isinstance(outer, _LOOPS)]
    turn = around[loops[-1] if loops else 0][0]  # with no loop, a function may call itself
    if (found := _candidate(turn)) is None:
        return False
    updates, ends = found
    if _is_line_search(turn, derived(ends, updates)):
        return False
    steered = ends or _walkers(node, updates, turn)
    # The answer may be kept in a variable, or the other arm may follow a `return`.
    answers = {update.name for update in updates_in([node], (), turn) if not update.arm}
    choices = [node, *[later for later in following if answers & reads(later)]]
    if not any(update.arm and update.name in steered for update in updates_in(choices, (), turn)):
        steered = _followers(node, updates, turn)
    if not steered:
        return False
    after = [x for _, _, rest in around[: loops[-1] + 1] for x in rest] if loops else []
    functions = (ast.FunctionDef, ast.ClassDef)
    after = [x for x in after if not isinstance(x, functions)]
    return not is_polished(node, steered, updates, after)


@functools.lru_cache(maxsize=256)
def _candidate(turn: ast.stmt) -> tuple[list[Update], set[str]] | None:
    """The updates and the `_ends` of a turn that may be a search's. Most are quickly ruled out."""
    if isinstance(turn, ast.FunctionDef):
        if turn.name not in map(called, ast.walk(turn)):
            return None
    elif not isinstance(turn, _LOOPS):
        return None
    updates = list(updates_in(turn.body, (), turn))
    ends = _ends(updates)
    return (updates, ends) if ends or any(map(_shrinks, updates)) else None


def _sources(name: str, updates: Sequence[Update]) -> set[str]:
    """The variables that one is computed from, or none unless that is by plain arithmetic."""
    assigned = {update.name for update in updates}
    changing = {update.name for update in updates if reads(update.value) & assigned}
    found, waiting = {name}, [name]
    while waiting:
        name = waiting.pop()
        for value in [update.value for update in updates if update.name == name]:
            if not _is_plain(value, changing):
                return set()
            waiting += reads(value) - found
            found |= reads(value)
    return found


def _is_plain(node: ast.expr, changing: set[str]) -> bool:
    """An index is not, since it is rounded. Nor is a Newton step, which divides by a slope.

    Nor is a residual, which adds something fixed to what changes, and so passes a derivative on.
    """
    if isinstance(node, ast.BinOp):
        parts = [node.left, node.right]
        left, right = (bool(reads(x) & changing) for x in parts)
        if (isinstance(node.op, ast.Div) and right) or (is_sum(node) and left != right):
            return False
        return isinstance(node.op, _ARITHMETIC) and all(_is_plain(x, changing) for x in parts)
    if isinstance(node, ast.Call):
        return called(node) in _MEANS and all(_is_plain(x, changing) for x in node.args)
    if isinstance(node, (ast.List, ast.Tuple)):
        return all(_is_plain(x, changing) for x in node.elts)
    if isinstance(node, ast.UnaryOp):
        return _is_plain(node.operand, changing)
    return isinstance(node, ast.Constant) or variable(node) is not None


def _ends(updates: Sequence[Update]) -> set[str]:
    """Two variables that different arms move to a point which is computed from both."""
    moves = [update for update in updates if update.arm]
    texts = [ast.unparse(x.value) for x in moves if x.name in reads(x.value)]
    copies = [x for x in moves if variable(x.value) or texts.count(ast.unparse(x.value)) > 1]
    arms = {x.name: {y.arm for y in copies if y.name == x.name} for x in copies}
    sources = {name: _sources(name, updates) for name in arms}
    for a, b in itertools.combinations(arms, 2):
        if a in sources[b] and b in sources[a] and arms[a].isdisjoint(arms[b]):
            is_computed = [x.name in sources[a] and not variable(x.value) for x in updates]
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
        moving = [side for side in sides if reads(side) & points]
        if others and any(isinstance(x, (ast.Break, ast.Return)) for x in rest):
            are_unlike = set(map(ast.unparse, sides)).isdisjoint(map(ast.unparse, others))
            terms = [x.right for x in moving if is_sum(x) and reads(x.right) & points]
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
    until = reads(turn.test) if isinstance(turn, ast.While) else set()
    last = until & {x.name for x in updates if x.arm} - {x.name for x in updates if not _shrinks(x)}
    steps = last or {x.name for x in updates if not x.arm and _shrinks(x)}
    moves = [x for x in updates if (x.name not in until if last else x.arm)]
    stepped = {name for name in {x.name for x in moves} - steps if steps & _sources(name, updates)}
    moves = [x for x in moves if x.name in stepped]
    found = {x.name for x in moves if reads(x.value) & derived({x.name}, updates)}
    # `if x > step: x -= step` only reduces a range, and what is left keeps its derivative.
    if len(found) == 1 and set(map(variable, _compared([node]))) == found | steps:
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
    own = list(updates_in([node], (), turn))
    directions = {x.name for x in own if changing.isdisjoint(_sizes(x.value))}
    tested = {name for part in ast.walk(node) if _is_sign(part) for name in reads(part)}
    found = set()
    for name, value, _ in updates:
        if is_sum(value):
            sizes = _sizes(value.right) & changing
            is_directed = sizes & directions or any(x.name == name and not x.arm for x in own)
            if variable(value.left) == name and sizes & steps and sizes <= steps | directions:
                if is_directed and tested & derived({name}, updates):
                    found.add(name)
    return found


def _is_sign(node: ast.AST) -> bool:
    return isinstance(node, ast.Compare) or called(node) in _SIGNS


def _sizes(node: ast.AST) -> set[str]:
    """The variables that an expression reads for more than a sign."""
    if isinstance(node, ast.Call) and called(node) == "copysign" and node.args:
        return _sizes(node.args[0])
    parts = () if _is_sign(node) else ast.iter_child_nodes(node)
    return set(filter(None, [variable(node)])).union(*map(_sizes, parts))


def _shrinks(update: Update) -> bool:
    """Whether a variable becomes half of itself or less, by a number in the source."""
    name, text = re.escape(update.name), ast.unparse(update.value).replace("-", "")
    if match := re.fullmatch(rf"{name} / ([\d.]+)", text):
        return float(match[1]) >= 2
    match = re.fullmatch(rf"{name} \* ([\d.]+)|([\d.]+) \* {name}", text)
    return match is not None and float(match[1] or match[2]) <= 0.5
