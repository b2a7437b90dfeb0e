"""`python -m gradrules rules [NAME]` and `python -m gradrules check [LIBRARY ...]`."""

from __future__ import annotations

import argparse
import difflib
import importlib.util
import os
import pkgutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gradrules.core.operation import registered
from gradrules.core.values import Function
from gradrules.dispatch import installed
from gradrules.dispatch.library import RuleLibrary, as_library, default_library
from gradrules.errors import ArgumentError, name_of
from gradrules.rules.loading import load_special_ufuncs
from gradrules.signature import Signature
from gradrules.testing.checker import RuleChecker, check_rule
from gradrules.testing.libraries import verdicts


class _Row(NamedTuple):
    function: str  # with its module
    text: str


class _Source(NamedTuple):
    title: str
    names: set[str]
    rows: list[_Row]
    failed: bool = False


def _full_name(function: Function) -> str:
    name, module = name_of(function), getattr(function, "__module__", None)
    if name.startswith("np."):
        return "numpy" + name.removeprefix("np")
    if getattr(sys.modules.get("scipy.special"), name, None) is function:
        module = "scipy.special"
    return f"{module}.{name}" if module else name


def _library_rows(library: RuleLibrary, origin: installed.Installed | None) -> Iterator[_Row]:
    for op, rules in library._rules.items():
        name = _full_name(op.function)
        own = origin is not None and origin.owns(op.function)
        for rule in rules:
            note = rule.kind if own else f"{rule.kind}, needs grad_from_rule"
            yield _Row(name, f"{name}: {rule} [{note}]")


def _builtin_rows() -> Iterator[_Row]:
    if importlib.util.find_spec("scipy") is not None:
        load_special_ufuncs()
    for op in registered():
        function, name = op.function, _full_name(op.function)
        if op.composite is None or not op.is_numpy or not name.startswith(("numpy.", "scipy.")):
            continue
        if isinstance(function, np.ufunc):
            signature = "x" if function.nin == 1 else ", ".join(_numbered(function.nin))
            signature = f"({signature})"
        else:
            signature = str(Signature.of_function(function) or "(...)")
        note = (
            " [refused]" if op.traits.refused else " [no derivative]" if op.traits.constant else ""
        )
        yield _Row(name, f"{name}{signature}{note}")


def _numbered(count: int) -> list[str]:
    return [f"x{i + 1}" for i in range(count)]


def _sources() -> Iterator[_Source]:
    for origin in installed.libraries():
        origin.load(warn=False)
        names = {origin.entry.name, origin.distribution.name}
        if origin.library is None:
            yield _Source(str(origin.failure), names, [], failed=True)
            continue
        if origin.library is origin.shipped:
            names.add(origin.library.name)
        rows = list(_library_rows(origin.library, origin))
        yield _Source(f"Installed library {origin}", names, rows)
    yield _Source("The default library", {"default"}, list(_library_rows(default_library, None)))
    yield _Source("Built-in rules", {"built-in", "builtin"}, sorted(set(_builtin_rows())))


def _is_called(function: str, name: str) -> bool:
    """Whether `name` is the function's, with or without its module or package."""
    package, _, bare = name.rpartition(".")
    package = "numpy" + package[2:] if package.partition(".")[0] == "np" else package
    inside = function.startswith(f"{package}.") and function.endswith(f".{bare}")
    return inside or f".{function}".endswith(f".{name}")


def _list_rules(name: str | None) -> int:
    sources = list(_sources())
    found = False
    for source in sources:
        whole = name is None or name in source.names
        rows = [row for row in source.rows if whole or _is_called(row.function, name or "")]
        if source.failed:
            print(source.title, file=sys.stderr)
            if name in source.names:
                return 1
        elif whole or rows:
            found = True
            print(source.title, *([row.text for row in rows] or ["no rules"]), sep="\n  ")
    if found:
        return 0
    known = {row.function.rpartition(".")[2] for source in sources for row in source.rows}
    close = difflib.get_close_matches(name or "", known.union(*(s.names for s in sources)))
    hint = f"Did you mean {' or '.join(close)}?" if close else "Leave it out to list every rule."
    print(f"No library, and no function with a rule, is named {name!r}. {hint}", file=sys.stderr)
    return 1


def _libraries(name: str | None) -> Iterator[tuple[str, RuleLibrary | None]]:
    """Those of that name, or all installed ones, with titles. For None, the title says why."""
    if name is not None and ":" in name:
        yield _imported(name)
        return
    known = installed.libraries()
    chosen = [o for o in known if name in (None, o.entry.name, o.distribution.name)]
    for origin in chosen:
        origin.load(warn=False)
        yield origin.failure or f"Installed library {origin}", origin.library
    if name is not None and not chosen:
        names = ", ".join(origin.entry.name for origin in known) or "none"
        fix = "Name one of those, or any library as module:attribute."
        yield f"No installed library is named {name!r} (installed: {names}). {fix}", None


def _imported(name: str) -> tuple[str, RuleLibrary | None]:
    try:
        found = pkgutil.resolve_name(name)
        if not isinstance(found, RuleLibrary | Mapping):
            return f"{name} is no RuleLibrary and no {{function: rule}} mapping.", None
        return f"Library {name}", as_library(found)
    except (Exception, SystemExit) as error:
        return f"{name} failed to load. {type(error).__name__}: {error}", None


def _check(names: Sequence[str | None], checker: RuleChecker, is_strict: bool) -> int:
    outcomes, is_missing = Counter[str](), False
    for title, library in (found for name in names for found in _libraries(name)):
        print(title, file=sys.stderr if library is None else sys.stdout, flush=True)
        is_missing |= library is None
        for function, rule, outcome, cause in verdicts(library, checker) if library else ():
            outcomes[outcome] += 1
            label = outcome.upper() if outcome == "failed" else outcome
            print(f"  {label}: {_full_name(function)}: {rule} [{rule.kind}]", flush=True)
            if cause:
                print(textwrap.indent(cause, "    "), flush=True)
    passed, failed, unchecked = (outcomes[key] for key in ("passed", "failed", "no examples"))
    print(f"{passed} passed, {failed} failed, {unchecked} without examples")
    if not outcomes and not is_missing:
        print("No rule was found. Install a library, or name one as module:attribute.")
    return int(bool(failed or is_missing or (is_strict and (unchecked or not passed))))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m gradrules")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "list rules, their signatures and where each comes from"
    rules = commands.add_parser("rules", help=about, description=about)
    rules.add_argument("name", nargs="?", metavar="NAME", help="a function or a library")
    about = "run check_rule on the examples that libraries declare"
    check = commands.add_parser("check", help=about, description=about)
    about = "an entry point's name or module:attribute; by default, all that are installed"
    check.add_argument("libraries", nargs="*", metavar="LIBRARY", help=about)
    about = "fail also if a rule has no examples, or there is no rule"
    check.add_argument("--strict", action="store_true", help=about)
    for name, kind in {"rtol": float, "atol": float, "order": int}.items():
        check.add_argument(f"--{name}", type=kind, help="as in check_rule.options")
    return parser


def _run(arguments: Sequence[str] | None) -> int:
    parser = _parser()
    given = parser.parse_args(arguments)
    if given.command == "rules":
        return _list_rules(given.name)
    try:
        checker = check_rule.options(rtol=given.rtol, atol=given.atol, order=given.order)
    except ArgumentError as error:
        parser.error(error.args[0])
    return _check(given.libraries or [None], checker, given.strict)


def _main(arguments: Sequence[str] | None = None) -> int:
    try:
        status = _run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # `| head`; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status


if __name__ == "__main__":
    sys.exit(_main())
