"""The rule libraries that packages ship through an entry point. Each loads on first need."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Mapping
from types import BuiltinFunctionType
from typing import TYPE_CHECKING, Any

from gradrules.core.levels import this_thread
from gradrules.core.locks import new_lock
from gradrules.core.values import Function
from gradrules.custom.rule import Rule
from gradrules.dispatch.library import RuleLibrary, as_library, rules_of_function
from gradrules.dispatch.unwrapping import class_method, underlying
from gradrules.errors import AmbiguousRuleError, name_of

if TYPE_CHECKING:
    from importlib.metadata import Distribution, EntryPoint

GROUP = "gradrules.libraries"
# Never held while a package is imported: a thread inside that import may be waiting for it.
_publishing = new_lock()


class Installed:
    """One entry point."""

    def __init__(self, entry: EntryPoint, distribution: Distribution) -> None:
        self.entry, self.distribution = entry, distribution
        self.module = entry.value.partition(":")[0].strip()
        self.shipped: Any = None  # the library or mapping itself
        self.library: RuleLibrary | None = None
        self.failure: str | None = None

    def __str__(self) -> str:
        about = self.distribution.metadata
        return f"{self.entry.name} ({self.entry.value}, from {about['Name']} {about['Version']})"

    @functools.cached_property
    def stub(self) -> Rule:
        """What stands for a declaration where the library applies without one."""
        return Rule(None, "import", source=self.library)

    @functools.cached_property
    def _contents(self) -> set[str]:
        """The modules and packages of the distribution. An editable install may list no files."""
        names = set((self.distribution.read_text("top_level.txt") or "").split())
        paths = [path.parts for path in self.distribution.files or ()]
        modules = [(*path[:-1], path[-1].partition(".")[0]) for path in paths]
        for parts in (*modules, tuple(self.module.split("."))):
            names.update(_prefixes(".".join(parts)))
        return names

    def owns(self, function: Function) -> bool:
        # A method that is written in C does not say, but its class does.
        in_c = class_method(function) if type(function) is BuiltinFunctionType else function
        module = getattr(getattr(in_c, "__objclass__", function), "__module__", None)
        return isinstance(module, str) and _package_of(module) in self._contents

    def rules(self, function: Function) -> list[Rule]:
        self.load()
        return [] if self.library is None else rules_of_function(self.library, function)

    def load(self, warn: bool = True) -> None:
        if self.library is not None or self.failure is not None:
            return
        # What a package computes as it is imported is no part of the call being traced.
        traces, this_thread.traces = this_thread.traces, []
        try:
            self._publish(self.entry.load())
        except (Exception, SystemExit) as error:
            if not _is_being_imported(self.module):  # else its rules are yet to be defined
                self._fail(error, warn)
        finally:
            this_thread.traces = traces

    def _publish(self, shipped: object) -> None:
        if not isinstance(shipped, RuleLibrary | Mapping):
            raise TypeError(
                "the entry point must name a RuleLibrary or a {function: rule} mapping, not a "
                + type(shipped).__name__
            )
        with _publishing:
            if self.library is None:
                self.shipped, self.library = shipped, as_library(shipped)

    def _fail(self, error: BaseException, warn: bool) -> None:
        with _publishing:
            if self.failure is not None:
                return
            self.failure = (
                f"The installed rule library {self} failed to load, so its rules are missing. "
                f"Repair or uninstall it. {type(error).__name__}: {error}"
            )
        if warn:
            warnings.warn(self.failure, RuntimeWarning, stacklevel=2)


_known: dict[tuple[str, str, str], Installed] = {}
_scanned: tuple[list[str] | None, list[Installed]] = (None, [])


def libraries() -> list[Installed]:
    """The entry points on the present `sys.path`, loaded or not."""
    global _scanned
    if _scanned[0] != sys.path:
        _scanned = (list(sys.path), _scan())
    return _scanned[1]


def _scan() -> list[Installed]:
    from importlib.metadata import distributions  # slow to import

    found = []
    first: dict[str, Distribution] = {}
    for distribution in distributions():
        try:
            entries = distribution.entry_points.select(group=GROUP)
        except (TypeError, ValueError):  # one package's damaged metadata must not hide the others
            if GROUP in (distribution.read_text("entry_points.txt") or ""):
                message = f"The entry points of {distribution.name} cannot be read. Reinstall it."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            continue
        # As with imports, a copy earlier on the path hides a later one.
        if entries and first.setdefault(distribution.name, distribution) is distribution:
            for entry in entries:
                key = (distribution.name, entry.name, entry.value)
                found.append(_known.setdefault(key, Installed(entry, distribution)))
    return sorted(found, key=lambda library: library.entry.name)


def undeclared(function: object) -> Installed | None:
    """The library whose rules apply to a function with no declaration: its own package's.

    Only that package's libraries are loaded, and nothing is registered for the function.
    """
    if not (everything := libraries()):
        return None
    function = underlying(function)
    return _only(function, [library for library in everything if library.owns(function)])


def requested(function: Function) -> list[Rule]:
    """The rules for a `grad_from_rule` that names no library, from whichever package has them."""
    library = _only(function, libraries())
    return [] if library is None else library.rules(function)


def advice(function: Function) -> str:
    """Lines for a `NoRuleError`: the libraries that failed, and those that could be asked."""
    lines = []
    for library in libraries():
        if library.rules(function) and not library.owns(function):
            lines.append(
                f"\nThe installed library {library} has a rule for it. As it is another package's "
                f"function, ask with @gr.grad_from_rule(of={name_of(function)})."
            )
    return "".join(lines) + failures()


def failures() -> str:
    return "".join(f"\n{library.failure}" for library in _scanned[1] if library.failure)


def _only(function: Function, candidates: list[Installed]) -> Installed | None:
    # Two entry points that name one object are no tie.
    found = {id(library.shipped): library for library in candidates if library.rules(function)}
    if len(found) > 1:
        name = name_of(function)
        raise AmbiguousRuleError(
            f"these installed libraries each have a rule for {name}:"
            + "".join(f"\n  {library}" for library in found.values())
            + f"\nChoose one with @gr.grad_from_rule(of={name}, library=...)."
        )
    return next(iter(found.values()), None)


def _prefixes(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[: i + 1]) for i in range(len(parts))]


def _package_of(module: str) -> str:
    """The outermost package that is not a namespace, since distributions share those."""
    names = _prefixes(module)
    return next((n for n in names if getattr(sys.modules.get(n), "__file__", None)), module)


def _is_being_imported(module: str) -> bool:
    specs = [getattr(sys.modules.get(name), "__spec__", None) for name in _prefixes(module)]
    return any(getattr(spec, "_initializing", False) for spec in specs)
