"""Calling a function while some of the variables that it reaches have other values.

Other threads may use those variables meanwhile. So where only functions lead to one, the call goes
to copies of those functions, and nothing is written. Any other is changed in place for the call,
and then put back unless it has been assigned again.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from gradrules.core.copying import Copier, Variable
from gradrules.core.mentions import mentions
from gradrules.core.reachable import MISSING, Reachable, load, store
from gradrules.core.telling import tell
from gradrules.core.values import Function
from gradrules.errors import describe

_REBUILT = (FunctionType, MethodType, functools.partial, tuple)


class Setting(NamedTuple):
    """A value for a variable."""

    place: object
    key: str
    value: object


def _cells(f: FunctionType) -> dict[str, CellType]:
    return dict(zip(f.__code__.co_freevars, f.__closure__ or (), strict=True))


class Usage:
    """What the code that was reached may do with variables.

    An attribute is known only by its name, and a method that was reached may never run.
    """

    def __init__(self, reachable: Reachable) -> None:
        self.assigned: set[Variable | str] = set()  # an attribute is there as ".name"
        self.updated: set[Variable | str] = set()  # read, and then assigned
        self.assigns_globals = False
        self._of_code: set[int] = set()  # the places that are cells or globals
        self._surely_updated: set[Variable | str] = set()
        methods = {
            id(v) for holder, _, _, v in reachable.references if type(holder) is not FunctionType
        }
        for f in reachable.functions:
            names = mentions(f.__code__)
            cells = _cells(f)
            self._of_code.update(map(id, (f.__globals__, *cells.values())))
            self.assigns_globals |= names.assigns_globals or "globals" in names.globals
            for name in names.assigned:
                variable = name if name[0] == "." else (id(cells.get(name, f.__globals__)), name)
                self.assigned.add(variable)
                if name in names.updated:
                    self.updated.add(variable)
                    if name[0] != "." or id(f) not in methods:
                        self._surely_updated.add(variable)
        owners: dict[str, int] = {}  # if several objects have an attribute, any one may be meant
        for _, place, key, _ in reachable.references:
            if place is not None and id(place) not in self._of_code:
                if owners.setdefault(key, id(place)) != id(place):
                    self._surely_updated.discard(f".{key}")

    def assigns(self, setting: Setting) -> bool:
        return self._among(self.assigned, setting)

    def updates(self, setting: Setting) -> bool:
        return self._among(self.updated, setting)

    def owns(self, setting: Setting) -> bool:
        """Whether the variable is surely the code's running state, as a counter or a cache is."""
        return self._among(self._surely_updated, setting)

    def _among(self, variables: set[Variable | str], setting: Setting) -> bool:
        is_attribute = id(setting.place) not in self._of_code
        found = (id(setting.place), setting.key) in variables
        return found or (is_attribute and f".{setting.key}" in variables)


class Rebinding:
    """A context that gives the function to call. With `again`, what it assigns is thrown away."""

    def __init__(
        self,
        function: Function,
        reachable: Reachable,
        usage: Usage,
        settings: Iterable[Setting],
        again: bool = False,
    ) -> None:
        self._again = again
        self._function, self._reachable, self._usage = function, reachable, usage
        self._settings = {(id(s.place), s.key): s for s in settings}
        self._replaced: list[tuple[Setting, Any]] = []
        self._copied: dict[int, object] = {}
        self._substitutes: dict[int, object] = {}

    def substitute(self, container: object) -> Any:
        """Before entering: a copy that the function will use in a container's place, if it can."""
        holders = self._reachable.holders([container])
        leading = {key: holder for key, holder in holders.items() if holder is not container}
        variables = [Setting(*r[1:]) for r in self._reachable.references if r[3] is container]
        if type(container) not in (list, dict) or not variables:
            return None
        if not all(self._can_copy(variable, leading) for variable in variables):
            return None
        self._copied |= holders
        return self._substitutes.setdefault(id(container), type(container)())

    def __enter__(self) -> Any:
        users: dict[Variable, list[object]] = {variable: [] for variable in self._settings}
        for holder, place, key, _ in self._reachable.references:
            if place is not None and (id(place), key) in users:
                users[id(place), key].append(holder)
        copied = self._copied
        rebound: dict[Variable, object] = {}
        for variable, setting in self._settings.items():
            holders = self._reachable.holders(users[variable])
            if self._can_copy(setting, holders):
                copied |= holders
                rebound[variable] = setting.value
            elif (present := load(setting.place, setting.key)) is not MISSING:
                self._replaced.append((setting, present))
                store(*setting)
        if not copied:
            return self._function
        copier = Copier(
            self._reachable,
            lambda value: self._substitutes.get(id(value), MISSING),
            copied,
            rebound,
        )
        return copier.copy(self._function)

    def _can_copy(self, setting: Setting, holders: dict[int, Any]) -> bool:
        """Whether the code would behave the same with copies of all that leads to a variable."""
        usage = self._usage
        if usage.assigns(setting) and not self._again:
            return False
        if usage.assigns_globals and (type(setting.place) is not CellType or len(holders) > 1):
            return False  # that write would go to a copy of the globals
        scope = getattr(self._function, "__globals__", None)
        return all(
            # Rules are found by a function's identity, and another module's may have some.
            (holder.__globals__ is scope and not holder.__dict__) or holder is self._function
            if type(holder) is FunctionType
            else type(holder) in _REBUILT
            for holder in holders.values()
        )

    def __exit__(self, *error: object) -> None:
        contested = []
        for setting, present in reversed(self._replaced):
            now: Any = load(setting.place, setting.key)
            if now is setting.value or (self._again and self._usage.assigns(setting)):
                store(setting.place, setting.key, present)
            elif self._usage.updates(setting):
                if all(isinstance(v, (int, float)) for v in (now, present, setting.value)):
                    # A counter that was shown its earlier value goes on from its present one.
                    store(setting.place, setting.key, present + (now - setting.value))
            elif not self._usage.assigns(setting):
                contested.append(setting.key)
        if contested:
            tell(
                f"{', '.join(contested)} was assigned, perhaps by another thread, while "
                f"{describe(self._function)} was being shown an earlier value of it. The new value "
                "is kept, but the derivative may have used it",
                "Copy it to a local variable first.",
            )


@contextlib.contextmanager
def set_in_place(settings: Sequence[Setting], lock: AbstractContextManager[Any]) -> Iterator[None]:
    """Give variables these values for a while. The lock is held if any has another now."""
    with contextlib.ExitStack() as stack:
        with lock:
            for place, key, value in settings:
                if (present := load(place, key)) is not value and present is not MISSING:
                    stack.enter_context(lock)
                    stack.callback(_put_back, Setting(place, key, value), present)
                    store(place, key, value)
        yield


def _put_back(setting: Setting, present: object) -> None:
    if load(setting.place, setting.key) is setting.value:
        store(setting.place, setting.key, present)


def present_values(reachable: Reachable) -> list[Setting]:
    """Of the cells and globals that the code assigns."""
    settings = []
    for f in reachable.functions:
        cells = _cells(f)
        for name in mentions(f.__code__).assigned:
            if (value := load(place := cells.get(name, f.__globals__), name)) is not MISSING:
                settings.append(Setting(place, name, value))
    return settings
