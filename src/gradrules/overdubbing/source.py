"""From a function's code to the code of its rewritten source.

The definition is compiled inside the classes and functions around it, and never run. So closures,
private names and `super()` mean what they did, and each instruction keeps the user's file and line.
"""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import pickle
import warnings
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any

from gradrules.core.locks import new_lock
from gradrules.core.mentions import nested_code
from gradrules.core.source_text import source_lines
from gradrules.overdubbing.scopes import mark_scopes
from gradrules.overdubbing.sites import Construct, Definition, mark_sites, sites
from gradrules.overdubbing.syntax import MARKER, Rewriter, runtime

_FLAGS = __future__.annotations.compiler_flag
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_rewriting = new_lock()  # neither `ast.parse` nor `catch_warnings` is safe from other threads
# By the id of a living code object, without and with `idle`. None if it is rewritten already.
_rewritten: tuple[dict[int, CodeType | str | None], ...] = ({}, {})
_originals: dict[int, CodeType] = {}  # of the functions that rewritten code defines


def rewritten(code: CodeType, module_globals: dict[str, Any], idle: bool = False) -> CodeType | str:
    """The new code, or the reason why there is none.

    With `idle` it is longer, and quicker while nothing is being differentiated.
    """
    try:
        return _rewritten[idle][id(code)] or code
    except KeyError:
        with _rewriting:
            result = _rewrite(code, module_globals, idle)
    _remember(code, result, idle)
    return result


def _remember(code: CodeType, result: CodeType | str | None, idle: bool) -> None:
    _rewritten[idle][id(code)] = result
    weakref.finalize(code, _rewritten[idle].pop, id(code), None)


def _rewrite(code: CodeType, module_globals: dict[str, Any], idle: bool) -> CodeType | str:
    source = "".join(source_lines(code, module_globals))
    if not source:
        return "its source is not available"
    try:
        tree, imports = _parse(source)
        statements = _around(tree.body, code.co_firstlineno)
        # An imported name compiles differently, but not in a notebook's lone statement.
        for before in (imports, []):
            for place, candidate in enumerate(_namesakes([*before, *statements], code)):
                if _matches(code, candidate):
                    mark_scopes(module := _copied(ast.Module(statements, [])))
                    found = mark_sites(module)
                    changed = ast.fix_missing_locations(Rewriter(idle).visit(_copied(module)))
                    new = _namesakes(changed.body, code)[place]
                    if new.co_freevars == code.co_freevars:
                        return _paired(_with_runtime(new, found), code)
    except (SyntaxError, ValueError):
        return "its source file no longer compiles"
    except RecursionError:
        return "its expressions are nested too deeply"
    if code.co_filename == "<string>":  # from exec, where Python 3.13 shows us the text of `-c`
        return "its source is not available"
    return "its source does not match the code that is loaded: the file may have been edited"


def original_of(code: CodeType) -> CodeType:
    """The code as it was written, if that is known. On plain values it is many times quicker."""
    return _originals.get(id(code), code)


def _paired(new: CodeType, old: CodeType) -> CodeType:
    """Note the original of each inner function that can be told from its neighbours."""

    def inner(code: CodeType) -> list[CodeType]:
        return [constant for constant in code.co_consts if type(constant) is CodeType]

    def place(code: CodeType) -> object:
        return code.co_qualname, code.co_firstlineno, code.co_freevars

    for each in inner(new):
        namesakes = [other for other in inner(old) if place(other) == place(each)]
        if len(namesakes) == 1:
            _originals[id(_paired(each, namesakes[0]))] = namesakes[0]
            weakref.finalize(each, _originals.pop, id(each), None)
    return new


def _copied(tree: ast.Module) -> ast.Module:
    return pickle.loads(pickle.dumps(tree))  # type: ignore[no-any-return]  # quicker than deepcopy


def definition_of(code: CodeType, module_globals: dict[str, Any]) -> Definition | str:
    """The tree of a function as it was written, or the reason why there is none."""
    if isinstance(new := rewritten(code, module_globals), str):
        return new
    for constant in new.co_consts:
        site = sites.get(constant) if type(constant) is str else None
        if site is not None and site.node is site.function:
            return site.function  # type: ignore[no-any-return]
    return "it is a generator"


def _matches(loaded: CodeType, compiled: CodeType) -> bool:
    if any("@pytest_ar" in inner.co_names for inner in nested_code(loaded)):
        return loaded.co_name != "<lambda>"  # pytest has rewritten its asserts
    return loaded == compiled


@functools.lru_cache(maxsize=64)
def _parse(source: str) -> tuple[ast.Module, list[ast.stmt]]:
    """The module, and a statement that imports each name that it does."""
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
    names = [ast.alias(name) for name in dict.fromkeys(_imported(tree.body))]
    return tree, [ast.fix_missing_locations(ast.Import(names))] if names else []


def _imported(statements: list[ast.stmt]) -> Iterator[str]:
    for statement in statements:
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            names = [(a.asname or a.name).partition(".")[0] for a in statement.names]
            yield from (name for name in names if name != "*")
        elif not isinstance(statement, _SCOPES):
            yield from _imported(_inner(statement))


def _inner(statement: ast.AST) -> list[ast.stmt]:
    found = []
    for child in ast.iter_child_nodes(statement):
        if isinstance(child, ast.stmt):
            found.append(child)
        elif isinstance(child, (ast.ExceptHandler, ast.match_case)):
            found += _inner(child)
    return found


def _around(statements: list[ast.stmt], line: int) -> list[ast.stmt]:
    """The statements at a line, in their classes but without the rest of those."""
    found: list[ast.stmt] = []
    for statement in statements:
        if line > (statement.end_lineno or 0):
            continue
        if line < _first_line(statement):
            break
        is_function = isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef))
        if (
            is_function
            or _is_in_header(statement, line)
            or not (inner := _around(_inner(statement), line))
        ):
            found.append(statement)
        elif isinstance(statement, ast.ClassDef):
            found.append(shell := copy.copy(statement))
            shell.body = inner
        else:
            found += inner
    return found


def _is_in_header(statement: ast.stmt, line: int) -> bool:
    """A header may share its line with the body, as in `for f in [lambda: 1]: f()`."""
    parts = [getattr(part, "context_expr", part) for part in ast.iter_child_nodes(statement)]
    return any(isinstance(p, ast.expr) and p.lineno <= line <= (p.end_lineno or 0) for p in parts)


def _first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))


def _namesakes(statements: list[ast.stmt], code: CodeType) -> list[CodeType]:
    """What they compile to in the place of `code`. There are several for lambdas on one line."""
    module = ast.Module(statements, [])
    flags = code.co_flags & _FLAGS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings(action="ignore"):  # they were given when it was first compiled
        compiled = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
    place = (code.co_qualname, code.co_firstlineno)
    return [c for c in nested_code(compiled) if (c.co_qualname, c.co_firstlineno) == place]


def _with_runtime(code: CodeType, found: list[Construct]) -> CodeType:
    constants = [
        _with_runtime(c, found) if type(c) is CodeType else runtime if _is_marker(c) else c
        for c in code.co_consts
    ]
    result = code.replace(co_consts=tuple(constants))
    for idle in (False, True):
        _remember(result, None, idle)
    weakref.finalize(result, len, found)  # which keeps them for as long as the code may name them
    return result


def _is_marker(constant: object) -> bool:
    return type(constant) is str and constant == MARKER
