"""Sparing most pullbacks the walk of a `Watch`.

The usual one reads only numbers, arrays and library functions. Its code says where those are kept,
so that is worked out once, and the walk is put off until one of them has changed.
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradrules.core.mentions import mentions, nested_code
from gradrules.core.ownership import is_users_module
from gradrules.core.reachable import ATOMS, MISSING, load
from gradrules.core.rebinding import Setting
from gradrules.core.snapshots import SMALL_BYTES, identical, snapshot
from gradrules.core.values import Function, Plain
from gradrules.custom.rule import Rule
from gradrules.custom.switches import FLAGS
from gradrules.custom.watch import Watch, showing

R = TypeVar("R")


class Variables(NamedTuple):
    """Those that a function's code reads."""

    code: CodeType
    fixed: tuple[int, ...]  # the places in its closure of those that nothing can assign again
    cells: tuple[tuple[int, str], ...]  # of the others
    globals: tuple[str, ...]
    imports: bool


@functools.lru_cache(maxsize=1024)
def _variables(code: CodeType, maker: CodeType | None) -> tuple[Any, ...]:
    names, fixed = mentions(code), set()
    if maker is not None and code in maker.co_consts:  # its locals are final once it has returned
        fixed = set(maker.co_cellvars) - {
            instruction.argval
            for inner in nested_code(maker)[1:]
            for instruction in dis.get_instructions(inner)
            if instruction.opname in ("STORE_DEREF", "DELETE_DEREF")
        }
    read = [(i, name) for i, name in enumerate(code.co_freevars) if name in names.used]
    return (
        tuple(i for i, name in read if name in fixed),
        tuple((i, name) for i, name in read if name not in fixed),
        tuple(name for name in names.globals if name in names.used),
        bool(names.imports),
    )


def watch_over(
    function: Any, rule: Rule, arguments: Sequence[object]
) -> Watch | ShallowWatch | None:
    """What will show a rule's map its variables as they are now. None if they cannot change."""
    if type(function) is not FunctionType or rule.is_ready_made or showing:
        return Watch(function, arguments, rule=rule.function)
    variables = rule.variables
    if variables is None or variables.code is not function.__code__:
        code, maker = function.__code__, getattr(rule.function, "__code__", None)
        variables = rule.variables = Variables(code, *_variables(code, maker))
    _, fixed, cells, names, imports = variables
    if imports or function.__defaults__ or function.__kwdefaults__:
        return Watch(function, arguments, rule=rule.function)
    closure, scope = function.__closure__ or (), function.__globals__
    settings: list[tuple[Any, str, object]] = []
    for i, name in cells:
        settings.append((closure[i], name, load(closure[i], name)))
    for name in names:
        if (value := scope.get(name, np)) is not np:
            settings.append((scope, name, value))
    arrays: list[tuple[Plain, bytes | Plain]] = []
    for i in fixed:
        try:
            value = closure[i].cell_contents
        except ValueError:  # it was never assigned
            continue
        if type(value) not in ATOMS and not _noted(value, arrays):
            return Watch(function, arguments, rule=rule.function)
    for _, _, value in settings:
        if type(value) in FLAGS or not (type(value) in ATOMS or _noted(value, arrays)):
            return Watch(function, arguments, rule=rule.function)
    return ShallowWatch(function, rule, settings, arrays) if settings or arrays else None


def _noted(value: Any, arrays: list[tuple[Plain, bytes | Plain]]) -> bool:
    """Whether a value leads to nothing further. An array is added, with its contents."""
    kind = type(value)
    if kind is np.ndarray:
        if not value.flags.writeable or value.dtype.hasobject:
            return value.base is None and not value.dtype.hasobject
        arrays.append((value, value.tobytes() if value.nbytes <= SMALL_BYTES else snapshot(value)))
        return True
    if kind is BuiltinFunctionType:
        return type(value.__self__) is ModuleType
    if kind is tuple:
        return ATOMS.issuperset(map(type, value))
    return kind is ModuleType and not is_users_module(value.__name__)


class ShallowWatch:
    __slots__ = ("arrays", "function", "rule", "settings")

    def __init__(
        self,
        function: Function,
        rule: Rule,
        settings: list[tuple[Any, str, object]],
        arrays: list[tuple[Plain, bytes | Plain]],
    ) -> None:
        self.function, self.rule, self.settings, self.arrays = function, rule, settings, arrays

    def show(self, action: Callable[[Function, Any], R], argument: object) -> R:
        for place, name, value in self.settings:
            if load(place, name) is not value:
                return self._in_full().show(action, argument)
        for array, old in self.arrays:
            if not (array.tobytes() == old if type(old) is bytes else identical(array, old)):  # type: ignore[arg-type]
                return self._in_full().show(action, argument)
        return (
            self._in_full().show(action, argument) if showing else action(self.function, argument)
        )

    def _in_full(self) -> Watch:
        arrays = [
            (array, np.frombuffer(old, array.dtype).reshape(array.shape))
            if isinstance(old, bytes)
            else (array, old)
            for array, old in self.arrays
            if not isinstance(old, bytes) or len(old) == array.nbytes
        ]
        settings = [Setting(*setting) for setting in self.settings if setting[2] is not MISSING]
        return Watch.of_past(self.function, self.rule.function, settings, arrays)
