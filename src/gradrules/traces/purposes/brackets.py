"""Recognising a search whose steps are chosen by comparisons alone, as those of bisection are.

Its points never take the derivative of what is compared, so its result has not the solution's. By
values it cannot be told from a look-up in a table, but the source tells: the search narrows a
bracket of floats, by arithmetic on that bracket alone.
"""

import ast
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gradrules.traces.purposes.syntax import Statements, called

_LOOPS = (ast.For, ast.While)
_MEANS = {"sqrt", "mean", "float"}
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
    steered = _ends(updates) or _walkers(updates)
    # The answer may be kept in a variable, or the other arm may follow a `return`.
    answers = {update.name for update in _updates([node], (), turn) if not update.arm}
    choices = [node, *[later for later in following if answers & _reads(later)]]
    if not any(update.arm and update.name in steered for update in _updates(choices, (), turn)):
        steered = _followers(node, updates, turn)
    if not steered:
        return False
    after = [x for _, _, rest in around[: loops[-1] + 1] for x in rest] if loops else []
    functions = (ast.FunctionDef, ast.ClassDef)
    return not _is_polished(steered, updates, [x for x in after if not isinstance(x, functions)])


def _updates(block: Statements, arm: Arm, turn: ast.stmt) -> Iterator[Update]:
    for i, node in enumerate(block):
        if isinstance(node, ast.If):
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
        elif isinstance(node, ast.AugAssign):
            yield from _assigned(node.target, ast.BinOp(node.target, node.op, node.value), arm)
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
            yield Update(name, value, inner)


def _variable(node: ast.AST) -> str | None:
    is_item = isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)
    return ast.unparse(node) if is_item or isinstance(node, (ast.Name, ast.Attribute)) else None


def _reads(node: ast.AST) -> set[str]:
    return set(filter(None, map(_variable, ast.walk(node))))


def _sources(name: str, updates: Sequence[Update]) -> set[str]:
    """The variables that one is computed from, or none unless that is by plain arithmetic."""
    changing = {update.name for update in updates}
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
    """An index is not, since it is rounded. Nor is a Newton step, which divides by a slope."""
    if isinstance(node, ast.BinOp):
        if isinstance(node.op, ast.Div) and _reads(node.right) & changing:
            return False
        parts = [node.left, node.right]
        return isinstance(node.op, _ARITHMETIC) and all(_is_plain(x, changing) for x in parts)
    if isinstance(node, ast.Call):
        return called(node) in _MEANS and all(_is_plain(x, changing) for x in node.args)
    if isinstance(node, (ast.List, ast.Tuple)):
        return all(_is_plain(x, changing) for x in node.elts)
    if isinstance(node, ast.UnaryOp):
        return _is_plain(node.operand, changing)
    return isinstance(node, ast.Constant) or _variable(node) is not None


def _ends(updates: Sequence[Update]) -> set[str]:
    """Two variables that different arms move to a point which is computed from both."""
    copies = [update for update in updates if update.arm and _variable(update.value)]
    arms = {x.name: {y.arm for y in copies if y.name == x.name} for x in copies}
    sources = {name: _sources(name, updates) for name in arms}
    for a, b in itertools.combinations(arms, 2):
        if a in sources[b] and b in sources[a] and arms[a].isdisjoint(arms[b]):
            is_computed = [x.name in sources[a] and not _variable(x.value) for x in updates]
            if any(is_computed):  # and not merely swapped
                return {a, b}
    return set()


def _walkers(updates: Sequence[Update]) -> set[str]:
    """The variables that an arm moves by a step which is halved in each turn."""
    steps = {update.name for update in updates if _halves(update)}
    moved = {update.name for update in updates if update.arm} - steps
    return {name for name in moved if steps & _sources(name, updates)}


def _followers(node: ast.stmt, updates: Sequence[Update], turn: ast.stmt) -> set[str]:
    """The variables that move by a halved step, times a sign that a statement takes from them."""
    steps = {update.name for update in updates if _halves(update)}
    changing = {update.name for update in updates}
    own = list(_updates([node], (), turn))
    directions = {x.name for x in own if changing.isdisjoint(_sizes(x.value))}
    tested = {name for part in ast.walk(node) if _is_sign(part) for name in _reads(part)}
    found = set()
    for name, value, _ in updates:
        if isinstance(value, ast.BinOp) and isinstance(value.op, (ast.Add, ast.Sub)):
            sizes = _sizes(value.right) & changing
            is_directed = sizes & directions or any(x.name == name for x in own)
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


def _halves(update: Update) -> bool:
    name, text = update.name, ast.unparse(update.value)
    forms = (f"{name} / 2", f"{name} / 2.0", f"{name} * 0.5", f"0.5 * {name}")
    return text in forms and not update.arm


def _is_polished(steered: set[str], updates: Sequence[Update], after: Statements) -> bool:
    """Whether a solver or a Newton step goes on from the result, and so gives it its derivative."""
    nodes = [part for statement in after for part in ast.walk(statement)]
    later = [x for node in nodes if isinstance(node, ast.stmt) for x in _updates([node], (), node)]
    results = _derived(steered, [*updates, *later])
    for node in nodes:
        if _SOLVERS.fullmatch(called(node)) and _reads(node) & results:
            return True
    quotients = {x.name for x in later if _has_quotient(x.value, results)}
    for node in [*nodes, *[update.value for update in later]]:
        if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Sub)):
            is_step = _has_quotient(node.right, results) or _reads(node.right) & quotients
            if is_step and _variable(node.left) in results:
                return True
    return False


def _derived(names: set[str], updates: Iterable[Update]) -> set[str]:
    reads = [(update.name, _reads(update.value)) for update in updates]
    while new := {name for name, read in reads if read & names} - names:
        names = names | new
    return names


def _has_quotient(node: ast.expr, names: set[str]) -> bool:
    """Whether it has a quotient in which both sides read some of these."""
    return any(
        isinstance(x.op, ast.Div) and _reads(x.left) & names and _reads(x.right) & names
        for x in ast.walk(node)
        if isinstance(x, ast.BinOp)
    )
