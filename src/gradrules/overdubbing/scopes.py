"""Which names in a syntax tree are not local, and so may hold what an earlier call left."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Iterator
from typing import Any

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def is_outer(node: ast.AST) -> bool:
    """Whether it is a global, or a variable of a function around the one that names it."""
    return hasattr(node, "is_outer")


def is_local(node: ast.AST) -> bool:
    """Whether it is a variable of the function that names it."""
    return hasattr(node, "is_local")


def shared(node: ast.AST) -> list[str]:
    """The variables of a function, or of a comprehension's clause, that inner functions use."""
    return sorted(getattr(node, "shared", ()))


def mark_scopes(node: ast.AST) -> None:
    """Marks survive a copy of the tree."""
    _mark(node, None)


def _mark(node: Any, own: set[str] | None) -> set[str]:
    """Returns the names that inner functions take from outside. `own` is None in no function."""
    if isinstance(node, ast.Name):
        if own is not None and node.id != "super":
            vars(node)["is_local" if node.id in own else "is_outer"] = True
        return set()
    if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
        body = _body(node)
        heading = [child for child in ast.iter_child_nodes(node) if child not in body]
        if isinstance(node, ast.ClassDef):
            return _mark_all(heading, own) | _mark_all(body, None)
        names = local_names(node)
        taken = _mark_all(body, names)
        vars(node)["shared"] = taken & names
        outer = {n.id for s in body for n in in_scope(s) if type(n) is ast.Name and is_outer(n)}
        return _mark_all(heading, own) | (taken - names) | outer
    if isinstance(node, _COMPREHENSIONS):
        first = node.generators[0].iter
        targets = [_bound([clause.target]) for clause in node.generators]
        parts = [p for c in node.generators for p in (c.target, c.iter, *c.ifs) if p is not first]
        parts += [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        taken = _mark_all(parts, None if own is None else own.union(*targets))
        for clause, names in zip(node.generators, targets, strict=True):
            vars(clause)["shared"] = taken & names
        return taken.difference(*targets) | _mark(first, own)
    return _mark_all(ast.iter_child_nodes(node), own)


def _body(scope: Any) -> list[ast.AST]:
    return scope.body if type(scope.body) is list else [scope.body]


def _mark_all(nodes: Iterable[ast.AST], own: set[str] | None) -> set[str]:
    return set[str]().union(*[_mark(node, own) for node in nodes])


def in_scope(root: ast.AST | list[Any], targets: bool = True) -> Iterator[ast.AST]:
    """The nodes that are not in the body of an inner function or class."""
    waiting = list(root) if isinstance(root, list) else [root]
    while waiting:
        node: Any = waiting.pop()
        yield node
        skipped: list[ast.AST] = []
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            skipped = _body(node)
        elif isinstance(node, ast.comprehension) and not targets:
            skipped = [node.target]
        waiting += [child for child in ast.iter_child_nodes(node) if child not in skipped]


def _bound(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in [each for root in nodes for each in in_scope(root, targets=False)]:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif name := getattr(node, "name", None) or getattr(node, "rest", None):
            names.add(name)  # of a definition, a handler or a pattern
    return names


def free_names(roots: list[Any], skipping: object = None, only_reads: bool = False) -> set[str]:
    """The variables that some nodes use, but for those of inner functions and comprehensions."""
    found: set[str] = set()
    for node in roots:
        inside = functools.partial(free_names, skipping=skipping, only_reads=only_reads)
        if isinstance(node, list):
            found |= inside(node)
        elif isinstance(node, ast.Name):
            found |= set() if only_reads and isinstance(node.ctx, ast.Store) else {node.id}
        elif isinstance(node, _FUNCTIONS):
            heading = [child for child in ast.iter_child_nodes(node) if child not in _body(node)]
            found |= inside(heading) | (inside(_body(node)) - local_names(node))
            found |= set() if only_reads or isinstance(node, ast.Lambda) else {node.name}
        elif isinstance(node, _COMPREHENSIONS):
            targets = _bound([clause.target for clause in node.generators])
            found |= inside([node.generators[0].iter])
            found |= inside(list(ast.iter_child_nodes(node))) - targets
        elif node is not skipping and not isinstance(node, (ast.ClassDef, ast.arg)):
            children = [
                c for c in ast.iter_child_nodes(node) if c is not getattr(node, "annotation", 0)
            ]
            found |= inside(children)
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                found.add(node.target.id)
        elif isinstance(node, ast.ClassDef) and only_reads:
            found |= {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
    return found


def local_names(function: Any) -> set[str]:
    if "local_names" not in vars(function):
        function.local_names = _local_names(function, _body(function))
    return function.local_names  # type: ignore[no-any-return]


def _local_names(function: Any, body: list[ast.AST]) -> set[str]:
    given = function.args
    parameters = [*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg]
    nodes = [node for statement in body for node in in_scope(statement)]
    declared = [
        n for node in nodes if isinstance(node, (ast.Global, ast.Nonlocal)) for n in node.names
    ]
    return (_bound(body) | {each.arg for each in parameters if each}).difference(declared)
