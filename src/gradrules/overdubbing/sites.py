"""The source of rewritten functions, and the places in it where a capture may begin.

Rewritten code names each by a key, which means nothing in another process.
"""

from __future__ import annotations

import ast
import functools
import itertools
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gradrules.overdubbing.scopes import free_names, in_scope, local_names, shared

KEY = "\0gradrules site "
Definition = ast.FunctionDef | ast.Lambda
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LOOKING_AROUND = {"locals", "vars", "eval", "exec", "dir", "breakpoint"}
_PROCESS, _serial = os.urandom(4).hex(), itertools.count()
sites: weakref.WeakValueDictionary[str, Construct] = weakref.WeakValueDictionary()


class Construct:
    """A node of a tree that is never rewritten, with the nodes from its function down to it."""

    def __init__(self, path: Sequence[Any], key: str) -> None:
        self.function, self.node, self.path, self.key = path[0], path[-1], path, key

    @functools.cached_property
    def own(self) -> set[str]:
        """The variables that belong to the running call."""
        names = local_names(self.function)
        for node in self.path:
            if isinstance(node, _COMPREHENSIONS):
                targets = [n for clause in node.generators for n in ast.walk(clause.target)]
                names = names | {n.id for n in targets if isinstance(n, ast.Name)}
        return names

    @functools.cached_property
    def rest(self) -> list[ast.stmt] | None:
        """The statements from after it to the end of its function, if those are to be tried too.

        A path that returns can join the others only there. And a list that ends there need never
        be made.
        """
        if not isinstance(self.node, ast.stmt):
            return None
        if not all(isinstance(node, ast.If) for node in self.path[1:-1]):
            return None
        used = {n.value.id for n in in_scope(self.node) if _is_list_use(n)}  # type: ignore[attr-defined]
        if not (contains(self.node, ast.Return) or used & self.private_lists):
            return None
        return [statement for block, at in self._blocks() for statement in block[at + 1 :]]

    def _blocks(self) -> Iterator[tuple[list[ast.stmt], int]]:
        """Those around it, from the inside, each with the position of the statement in it."""
        for parent, child in reversed(list(itertools.pairwise(self.path))):
            for _, block in ast.iter_fields(parent):
                if isinstance(block, list) and isinstance(child, ast.stmt) and child in block:
                    yield block, block.index(child)

    @functools.cached_property
    def _earlier(self) -> list[Any]:
        """The nodes that may have run when it is reached."""
        is_in_loop = any(isinstance(node, (ast.For, ast.While)) for node in self.path[:-1])
        nodes = in_scope(self.function.body)
        return [node for node in nodes if is_in_loop or _starts_before(node, self.node)]

    @functools.cached_property
    def private_tables(self) -> set[str]:
        """Those of the private lists whose items are private lists too."""
        nested = [n.value for n in self._earlier if type(n) is ast.Subscript]
        harmless = {
            n.value for n in nested if type(n) is ast.Subscript and type(n.slice) is not ast.Slice
        }
        for node in self._earlier:
            if type(node) is ast.Assign and type(node.value) is ast.ListComp:
                harmless.update(node.targets if _makes_list(node.value.elt) else ())
        others = {n.id for n in self._earlier if type(n) is ast.Name and n not in harmless}
        return self.private_lists - others

    @functools.cached_property
    def private_lists(self) -> set[str]:
        """The variables that hold a list to which nothing else can refer when it is reached."""
        earlier = self._earlier
        harmless: set[ast.AST] = {n.value for n in earlier if _is_list_use(n)}
        made = {name for node in earlier for name in _new_lists(node)}
        others = {n.id for n in earlier if type(n) is ast.Name and n not in harmless | made}
        return {name.id for name in made} - others - self._always_live - _parameters(self.function)

    @functools.cached_property
    def _always_live(self) -> set[str]:
        nodes = list(in_scope(self.function.body))
        if any(type(node) is ast.Name and node.id in _LOOKING_AROUND for node in nodes):
            return self.own
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        consumed = {call.args[0] for call in calls if call.args and _consumes(call)}
        lazy = [n for n in nodes if isinstance(n, ast.GeneratorExp) and n not in consumed]
        return {*shared(self.function), *[name for node in lazy for name in free_names([node])]}

    def is_live(self, name: str, with_rest: bool) -> bool:
        """Whether a variable may be read, after the capture, before it is assigned."""
        if name in self._always_live or not isinstance(self.node, ast.stmt):
            return True
        if with_rest:
            return False
        if any(isinstance(node, (ast.Try, ast.TryStar, ast.With)) for node in self.path):
            return name in free_names(
                [self.function.body], skipping=self.node
            ) or self._is_read_by_loops(name)
        for block, at in self._blocks():
            if (found := _first_use(block[at + 1 :], name)) is not None:
                return found or self._is_read_by_loops(name)
        return self._is_read_by_loops(name)

    def _is_read_by_loops(self, name: str) -> bool:
        """Whether a loop around it may read a variable in its next turn, or once it is left."""
        loops = [node for node in self.path[:-1] if isinstance(node, (ast.For, ast.While))]
        if loops and contains(loops[0], (ast.Break, ast.Continue), into_loops=True):
            after = [s for s in in_scope(self.function.body) if _starts_before(loops[0], s, True)]
            if any(
                type(n) is ast.Name and n.id == name and type(n.ctx) is not ast.Store for n in after
            ):
                return True
        return any(_first_use([loop], name) for loop in loops)


def _consumes(call: ast.Call) -> bool:
    name = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
    return name in ("sum", "min", "max", "any", "all", "list", "tuple", "prod", "fsum", "fromiter")


def _parameters(function: Definition) -> set[str]:
    return {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}


def _starts_before(a: Any, b: Any, whole: bool = False) -> bool:
    """With `whole`, whether it also ends before."""
    if not hasattr(a, "lineno") or not hasattr(b, "lineno"):
        return False
    place = (a.end_lineno, a.end_col_offset) if whole else (a.lineno, a.col_offset)
    return bool(place < (b.lineno, b.col_offset))


def _is_list_use(node: ast.AST) -> bool:
    is_use = isinstance(node, ast.Subscript) or getattr(node, "attr", None) == "append"
    return is_use and isinstance(node.value, ast.Name)  # type: ignore[attr-defined]


def _new_lists(node: ast.AST) -> list[ast.Name]:
    """The targets of an assignment that get a list which it makes."""
    if isinstance(node, ast.Assign) and len(node.targets) == 1:
        pairs: Iterable[Any] = [(node.targets[0], node.value)]
    elif isinstance(node, ast.AnnAssign):
        pairs = [(node.target, node.value)]
    else:
        return []
    ((target, value),) = pairs
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        has_stars = ast.Starred in map(type, (*target.elts, *value.elts))
        pairs = () if has_stars else zip(target.elts, value.elts, strict=False)
    return [name for name, value in pairs if isinstance(name, ast.Name) and _makes_list(value)]


def _makes_list(node: ast.expr) -> bool:
    return isinstance(getattr(node, "left", node), (ast.List, ast.ListComp))


def _reads(node: ast.AST | None, name: str) -> bool:
    return node is not None and name in free_names([node], only_reads=True)


def _first_use(block: Sequence[ast.stmt], name: str) -> bool | None:
    """True if a variable may be read first, and False if it is surely assigned first."""
    for statement in block:
        if isinstance(statement, (ast.For, ast.While, ast.If)):
            if _reads(getattr(statement, "iter", None) or statement.test, name):  # type: ignore[union-attr]
                return True
            is_target = isinstance(statement, ast.For) and _assigns(statement.target, name)
            uses = [False if is_target else _first_use(statement.body, name)]
            uses.append(_first_use(statement.orelse, name))
            if True in uses or (isinstance(statement, ast.If) and None not in uses):
                return True in uses
        elif _reads(statement, name):
            return True
        elif isinstance(statement, ast.Assign) and any(
            _assigns(t, name) for t in statement.targets
        ):
            return False
    return None


def _assigns(target: ast.expr, name: str) -> bool:
    if isinstance(target, (ast.Tuple, ast.List)):
        return any(_assigns(each, name) for each in target.elts)
    return isinstance(target, ast.Name) and target.id == name


def contains(root: Any, kinds: Any, into_loops: bool = False) -> bool:
    """Whether a statement has such a one, that is not an inner function's or an inner loop's."""
    is_return = kinds is ast.Return
    waiting = list(root) if isinstance(root, list) else list(ast.iter_child_nodes(root))
    while waiting:
        if isinstance(node := waiting.pop(), kinds):
            return True
        if isinstance(node, (ast.For, ast.While)) and not (is_return or into_loops):
            waiting += node.orelse
        elif not isinstance(node, (*_SCOPES, ast.expr)):
            waiting += ast.iter_child_nodes(node)
    return False


def _can_begin(node: ast.AST) -> bool:
    if isinstance(node, ast.If):  # one that leaves its loop is captured only with that
        return not contains(node, (ast.Break, ast.Continue))
    if isinstance(node, (ast.For, ast.While)):
        return not contains(node.orelse, (ast.Break, ast.Continue))
    if isinstance(node, ast.Call):
        if len(node.args) == 1 and getattr(node.func, "id", "") in ("sum", "min", "max"):
            return isinstance(node.args[0], (ast.Name, ast.GeneratorExp, ast.ListComp))
        return bool(node.args) and isinstance(node.args[0], (ast.ListComp, ast.GeneratorExp))
    if isinstance(node, ast.Compare):
        return len(node.ops) > 1
    return isinstance(node, (ast.IfExp, ast.BoolOp, ast.ListComp))


def mark_sites(tree: ast.AST) -> list[Construct]:
    """Give keys to the nodes, and the names that they need. Marks survive a copy of the tree.

    The keys hold for as long as the result is kept.
    """
    found: list[Construct] = []

    def visit(node: Any, path: list[Any] | None) -> None:
        if isinstance(node, _SCOPES):
            body = node.body if isinstance(node.body, list) else [node.body]
            is_plain = isinstance(node, Definition) and not any(
                isinstance(inner, (ast.Yield, ast.YieldFrom)) for inner in in_scope(body)
            )
            for child in ast.iter_child_nodes(node):
                if child in body:
                    visit(child, [node] if is_plain else None)
                elif path is not None or isinstance(child, ast.arguments):
                    visit(child, None)
            if is_plain:
                add([node])
            return
        path = path and [*path, node]
        if path and _can_begin(node):
            site = add(path)
            node.site_names = sorted(free_names([node, site.rest or []]))
            node.may_return = site.rest is not None or contains(node, ast.Return)
        for child in ast.iter_child_nodes(node):
            if child is not getattr(node, "annotation", None):
                visit(child, path)

    def add(path: list[Any]) -> Construct:
        path[-1].site_key = key = f"{KEY}{_PROCESS} {next(_serial)}"
        found.append(site := Construct(path, key))
        sites[key] = site
        return site

    visit(tree, None)
    return found
