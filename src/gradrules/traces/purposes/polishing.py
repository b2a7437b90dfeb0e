"""Recognising code that goes on from a search's result, and so gives it its derivative."""

import ast
import re
from collections.abc import Sequence
from typing import TypeGuard

from gradrules.traces.purposes.syntax import Statements, called
from gradrules.traces.purposes.updates import Update, derived, is_sum, reads, updates_in, variable

_SOLVERS = re.compile(r"newton|fsolve|root(_scalar)?|brent[qh]?|minimize(_scalar)?")


def is_polished(
    test: ast.stmt, steered: set[str], updates: Sequence[Update], after: Statements
) -> bool:
    """Whether the result gets its derivative from a solver, a Newton step or an interpolation."""
    nodes = [part for statement in after for part in ast.walk(statement)]
    later = [
        x for node in nodes if isinstance(node, ast.stmt) for x in updates_in([node], (), node)
    ]
    both = [*updates, *later]
    results = derived(steered, both)
    for call in [x for x in nodes if isinstance(x, ast.Call) and _SOLVERS.fullmatch(called(x))]:
        starts = [*call.args[1:], *[x.value for x in call.keywords if x.arg != "args"]]
        if any(reads(start) & results for start in starts):
            return True
    givens = _givens(test, updates) - results
    residuals = {x.name for x in both if _has_residual(x.value, givens, results)}
    residuals |= {x.name for x in both if not is_sum(x.value) and reads(x.value) & residuals}
    # Each is a residual over something that the result gives too.
    quotients = [
        x
        for x in nodes
        if isinstance(x, ast.BinOp) and isinstance(x.op, ast.Div) and reads(x.right) & results
        if reads(x.left) & residuals or _has_residual(x.left, givens, results)
    ]
    for x in quotients:  # an interpolation: `... / (above - below)`, or `(a - low) / (high - low)`
        if _is_difference(x.right) and (ends := _terms(x.right)) <= results:
            is_share = _is_difference(x.left) and _terms(x.left) & ends and _terms(x.left) & givens
            if is_share or ends <= residuals:
                return True
    steps = {x.name for x in later if any(part in quotients for part in ast.walk(x.value))}
    return any(
        reads(x.right) & steps or any(part in quotients for part in ast.walk(x.right))
        for x in [*nodes, *[update.value for update in later]]
        if is_sum(x) and variable(x.left) in results
    )


def _givens(test: ast.stmt, updates: Sequence[Update]) -> set[str]:
    """The names that a test is computed from, among which are those that state the problem."""
    names = set(reads(getattr(test, "test", test)))
    while new := {n for x in updates if x.name in names for n in reads(x.value)} - names:
        names |= new
    return names - {"np", "numpy", "math"}


def _has_residual(node: ast.expr, givens: set[str], results: set[str]) -> bool:
    """Whether a difference or a call in it puts the result back into the problem."""
    parts = [x for x in ast.walk(node) if called(x) in givens or _is_difference(x)]
    return any(reads(x) & givens and reads(x) & results for x in parts)


def _terms(difference: ast.BinOp) -> set[str]:
    return {ast.unparse(difference.left), ast.unparse(difference.right)}


def _is_difference(node: ast.AST) -> TypeGuard[ast.BinOp]:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub)
