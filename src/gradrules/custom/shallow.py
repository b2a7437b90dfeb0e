"""Sparing most pullbacks the walk of a `Watch`.

The usual one reads only numbers, arrays and library functions. Its code says where those are kept,
so that is worked out once, and the walk is put off until one of them has changed.
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np

from gradrules.core.mentions import mentions, nested_code
from gradrules.core.ownership import is_users_module
from gradrules.core.reachable import ATOMS, MISSING, load
from gradrules.core.rebinding import Setting
from gradrules.core.snapshots import SMALL_BYTES, identical, snapshot
from gradrules.core.values import Function, Plain
from gradrules.custom.rule import Rule
from gradrules.custom.switches import FLAGS
from gradrules.custom.watch import Watch, shown_arrays

R = TypeVar("R")
Snapshots = tuple[tuple[Plain, bytes | Plain], ...]


class Variables:
    """Those that the code of a rule's map reads."""

    __slots__ = ("cells", "code", "fixed", "globals", "need_walk")
    fixed: tuple[int, ...]  # the places in its closure of those that nothing can assign again
    cells: tuple[tuple[int, str], ...]  # of the others
    globals: tuple[str, ...]

    def __init__(self, code: CodeType, rule: Rule) -> None:
        maker = getattr(rule.function, "__code__", None)
        self.fixed, self.cells, self.globals, imports = _variables(code, maker)
        self.code, self.need_walk = code, imports or rule.is_ready_made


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
    if type(function) is not FunctionType or shown_arrays:
        return _in_full(function, rule, arguments)
    variables = rule.variables
    if variables is None or variables.code is not function.__code__:
        variables = rule.variables = Variables(function.__code__, rule)
    if variables.need_walk or function.__defaults__ or function.__kwdefaults__:
        return _in_full(function, rule, arguments)
    closure: Any = function.__closure__
    # Tuples, since most stay empty.
    settings: tuple[tuple[Any, str, object], ...] = ()
    arrays: Snapshots | None = ()
    for name in variables.globals:
        # A built-in name is not there, and nothing changes NumPy: one test skips both.
        if (value := function.__globals__.get(name, np)) is not np:
            settings += ((function.__globals__, name, value),)
    for i in variables.fixed:
        try:
            value = closure[i].cell_contents
        except ValueError:  # it was never assigned
            continue
        if type(value) not in ATOMS and (arrays := _with_snapshot(arrays, value)) is None:
            return _in_full(function, rule, arguments)
    if not (settings or variables.cells):
        return ShallowWatch(function, rule, settings, arrays) if arrays else None
    for i, name in variables.cells:
        settings += ((closure[i], name, load(closure[i], name)),)
    for _, _, value in settings:
        if type(value) in FLAGS or (arrays := _with_snapshot(arrays, value)) is None:
            return _in_full(function, rule, arguments)
    return ShallowWatch(function, rule, settings, arrays)  # type: ignore[arg-type]


def _in_full(function: Function, rule: Rule, arguments: Sequence[object]) -> Watch:
    return Watch(function, arguments, rule=rule.function)


def _with_snapshot(arrays: Any, value: Any) -> Snapshots | None:
    """The snapshots, with that of a value if it needs one. None if it leads to something more."""
    kind = type(value)
    if kind is np.ndarray:
        if value.dtype.hasobject:
            return None
        if not value.flags.writeable:
            return arrays if value.base is None else None
        return *arrays, (value, value.tobytes() if value.nbytes <= SMALL_BYTES else snapshot(value))
    if kind is BuiltinFunctionType:
        is_final = type(value.__self__) is ModuleType
    elif kind is tuple:
        is_final = ATOMS.issuperset(map(type, value))
    else:
        is_final = kind in ATOMS or (kind is ModuleType and not is_users_module(value.__name__))
    return arrays if is_final else None


class ShallowWatch:
    """A few variables and arrays as they were. It becomes a `Watch` if one of them changes."""

    __slots__ = ("arrays", "function", "rule", "settings")

    def __init__(
        self,
        function: Function,
        rule: Rule,
        settings: Sequence[tuple[Any, str, object]],
        arrays: Snapshots,
    ) -> None:
        self.function, self.rule, self.settings, self.arrays = function, rule, settings, arrays

    def show(self, action: Callable[[Function, Any], R], argument: object) -> R:
        for place, name, value in self.settings:
            if load(place, name) is not value:
                return self._in_full().show(action, argument)
        for array, old in self.arrays:
            if not (array.tobytes() == old if type(old) is bytes else identical(array, old)):  # type: ignore[arg-type]
                return self._in_full().show(action, argument)
        if shown_arrays:  # perhaps by another thread, which only a `Watch` can tell of
            return self._in_full().show(action, argument)
        return action(self.function, argument)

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
