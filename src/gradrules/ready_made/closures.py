"""A function, or anything that holds some, as a function of the boxes that it can reach.

It is copied, with its closure, globals and objects, so that a derivative taken later sees them as
they were at the conversion, and so that threads and nested calls share nothing. A variable of what
cannot be copied, such as a class, is set in place for each call instead.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from gradrules.callstack import PACKAGE, package_of
from gradrules.core.containers import Structure, flatten, holds_live, is_live
from gradrules.core.copying import CACHED, Copier, is_linear_operator
from gradrules.core.forms import form_of, is_sparse
from gradrules.core.levels import Box, recording_trace
from gradrules.core.locks import new_lock
from gradrules.core.operands import is_number, unbox_objects
from gradrules.core.ownership import has_users_code
from gradrules.core.reachable import MISSING, Reachable, Reference
from gradrules.core.rebinding import Setting, Usage, set_in_place
from gradrules.core.snapshots import own_copy
from gradrules.core.transformed import Transformed
from gradrules.core.values import Function
from gradrules.errors import ArgumentError, EscapeError, count, describe, name_of
from gradrules.overdubbing.following import has_rules
from gradrules.overdubbing.promotion import twin_or_self
from gradrules.overdubbing.source import original_of
from gradrules.ready_made.leftovers import Leftovers

_NAMESPACES = (FunctionType, type, ModuleType)


def closure_convert(f: Function, /, *example_args: object) -> tuple[Function, list[Any]]:
    """`(g, values)`: the tracked values that `f` reaches, and `g(*args, *values)`, which has none.

    `f` is not called. The examples only show what code it may hand its objects to.
    """
    if not callable(f):
        raise ArgumentError(f"closure_convert takes a function first, not {f!r}.")
    closure, values = close(f, readers=example_args)
    if closure is not None and closure.missed:
        raise EscapeError(
            f"{describe(f)} reaches a tracked value in a {closure.missed}, which closure_convert "
            "cannot rebuild. Keep it in a variable, an attribute, a list, a tuple or a dict."
        )
    return f if closure is None else ConvertedFunction(closure, name_of(f)), values


class ConvertedFunction:
    """The `g` of `closure_convert`."""

    def __init__(self, closure: Closure, name: str) -> None:
        self._closure, self.__name__ = closure, name

    def __repr__(self) -> str:
        return f"<{self.__name__}, with {count(self._closure.size, 'value')} as last arguments>"

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if (start := len(args) - self._closure.size) < 0:
            raise ArgumentError(
                f"{self!r} was given {count(len(args), 'argument')}. Call it as g(*args, *values)."
            )
        with self._closure.filled(args[start:], keeps_logs=True) as f:
            return f(*args[:start], **kwargs)


@dataclass(frozen=True, eq=False)
class _Gap:
    """Where a box was: by itself, or as the one array of a sparse matrix or a rotation."""

    position: int
    structure: Structure


def close(value: object, readers: Sequence[object] = ()) -> tuple[Closure | None, list[Any]]:
    """A value without its boxes, or None if it has none, and those boxes.

    `readers` is other code that the value will be given to, which may read its attributes.
    """
    reachable, logs = _walk(value, readers)
    boxed = _boxed(reachable)
    if not boxed:
        return None, []
    if (recorder := recording_trace()) is not None:
        recorder.note_code(value, ())  # all else that it reaches is constant from now on
    values: list[Any] = []
    return Closure(value, reachable, boxed, logs, values), values


def hides_boxes(value: object, readers: Sequence[object]) -> bool:
    """Whether a container leads to boxes in other ways than as its leaves."""
    reachable = _walk(value, readers)[0]
    leading = reachable.holders(_boxed(reachable))
    hiding = [leaf for leaf in flatten(value)[0] if not _is_leaf(leaf)]
    hiding += [each for each in leading.values() if issubclass(type(each), _NAMESPACES)]
    return any(id(each) in leading for each in hiding)


def _walk(value: object, readers: Sequence[object]) -> tuple[Reachable, list[object]]:
    """What a value reaches, and apart from that the lists that are only appended to."""
    code = Reachable(*readers).functions if readers else []
    reachable = Reachable(value, readers=code)
    logs: list[object] = [each for each in reachable.containers if type(each) is list]
    if logs:
        used = set(map(id, Reachable(value, readers=code, watching=True).containers))
        if logs := [log for log in logs if id(log) not in used]:
            reachable = Reachable(value, readers=code, known=logs)
    return reachable, logs


def _is_leaf(value: object) -> bool:
    kind: Any = type(value)
    if issubclass(kind, (Box, np.ndarray, _Gap)):
        return True
    return (form := form_of(kind)) is not None and form.is_one_array


def _seen(leaf: Any) -> object:
    """With the boxes that `overdub` keeps for it, or that an object array has, in its place."""
    leaf = twin_or_self(leaf)
    is_mixed = type(leaf) is np.ndarray and is_live(leaf) and not all(map(is_number, leaf.flat))
    return leaf if is_mixed else unbox_objects(leaf)


def _may_be_operator(value: Any) -> bool:
    if type(value) is ModuleType:
        return value.__name__ == PACKAGE
    is_ours = type(value) is FunctionType and package_of(value) == PACKAGE
    return is_ours or issubclass(type(value), Transformed)


def _is_boxed(value: Any) -> bool:
    return _is_leaf(value) and holds_live(twin_or_self(value))


def _boxed(reachable: Reachable) -> list[object]:
    return [x for holder, _, _, x in reachable.references if _is_boxed(x) and not _is_leaf(holder)]


class Closure:
    """Any value without its boxes, which are added to `values`."""

    def __init__(
        self,
        value: object,
        reachable: Reachable,
        boxed: list[object],
        logs: list[object],
        values: list[Any],
    ) -> None:
        self._gaps: dict[int, _Gap] = {}
        self._logs, self._lock = {id(log): log for log in logs}, new_lock()
        leading = reachable.holders(boxed)
        # A cache that leads to no box holds constants, which may be dear.
        self._caches = {id(x) for x in reachable.objects if type(x) is CACHED} - leading.keys()
        copier = Copier(reachable, self._exchange(lambda leaf: self._take(leaf, values)))
        template = copier.copy(value)
        self._set: list[Reference] = []  # the variables that are set in place
        self._pinned: list[Setting] = []  # and those that are only if they have changed
        self.missed = ""  # the kind of holder, if one has a box that cannot be taken out
        usage = Usage(reachable)
        for holder, place, key, part in reachable.references:
            if copier.copy_of(holder) is not holder or _is_leaf(holder):
                continue
            if id(part) not in leading or issubclass(type(part), _NAMESPACES):
                is_variable = place is not None and issubclass(type(holder), _NAMESPACES)
                if is_variable and not usage.assigns(setting := Setting(place, key, part)):
                    self._pinned.append(setting)
            elif place is not None and copier.copy(part) is not part:
                self._set.append((holder, place, key, part))
            elif _is_boxed(part):
                self.missed = type(holder).__name__
        if any(id(leaf) not in self._gaps for leaf in boxed):
            self.missed = self.missed or "container of other objects too"
        self.size = len(values)
        self._has_operators = any(_may_be_operator(part) for *_, part in reachable.references)
        self._template = template, [copier.copy(part) for *_, part in self._set]
        self._reachable = Reachable(self._template, known=logs, readers=reachable.readers)
        # A list, from which only the first solve can pop it.
        self._original = [(value, reachable, [part for *_, part in self._set])]
        # Without the holders and the values, which lead to boxes.
        self._set = [(None, place, key, None) for _, place, key, _ in self._set]

    def _take(self, leaf: object, values: list[Any]) -> object:
        (box, *others), structure = flatten(_seen(leaf))
        if others or not (isinstance(box, Box) and is_live(box)):
            return _copied(leaf)
        values.append(own_copy(box))
        return self._gaps.setdefault(id(leaf), _Gap(len(values) - 1, structure))

    def _exchange(self, change: Callable[[Any], object], keeps_logs: bool = True) -> Function:
        def exchange(value: object) -> object:
            if _is_leaf(value):
                return change(value)
            if id(value) in self._logs:
                return value if keeps_logs else type(value)()
            if id(value) in self._caches:
                return value
            if type(value) is FunctionType:  # rules are found by its identity
                is_ours = str(value.__globals__.get("__name__")).partition(".")[0] == PACKAGE
                is_copied = has_users_code(value) or (is_ours and value.__closure__ is not None)
                return MISSING if is_copied and not has_rules(value) else value
            return MISSING

        return exchange

    def filled(
        self, values: Sequence[Any], keeps_logs: bool = False, is_plain: bool = False
    ) -> contextlib.AbstractContextManager[Any]:
        """A context that gives a new copy with these values, and by default with empty logs."""

        def fill(leaf: object) -> object:
            return _filled(leaf, values) if type(leaf) is _Gap else _copied(leaf)

        copier = Copier(self._reachable, self._exchange(fill, keeps_logs))
        value, parts = copier.copy(self._template)
        if is_plain:
            self._as_written(copier)
        return self._entered(copier, value, parts, values)

    @contextlib.contextmanager
    def for_solving(self, values: Sequence[Any], solver: str) -> Iterator[Any]:
        """As `filled`, but the first solve fills the caller's logs and counters."""
        if not self._original:
            with self.filled(values, is_plain=True) as value:
                yield value
            return
        value, reachable, parts = self._original.pop()

        def fill(leaf: object) -> object:
            gap = self._gaps.get(id(leaf))
            return _copied(leaf) if gap is None else _filled(gap, values)

        copier = Copier(reachable, self._exchange(fill))
        copy, parts = copier.copy(value), list(map(copier.copy, parts))
        self._as_written(copier)
        leftovers = Leftovers(reachable, copier)
        with self._entered(copier, copy, parts, values):
            yield copy
        leftovers.pass_back(f"the function given to {solver}")

    def _as_written(self, copier: Copier) -> None:
        """A solver needs no rewritten code, but an operator in its callback may."""
        for f in copier.made if not self._has_operators else ():
            if type(f) is FunctionType:
                f.__code__ = original_of(f.__code__)

    @contextlib.contextmanager
    def _entered(
        self, copier: Copier, value: object, parts: list[object], values: Sequence[Any]
    ) -> Iterator[Any]:
        pairs = zip(self._set, parts, strict=True)
        settings = [Setting(place, key, part) for (_, place, key, _), part in pairs]
        with set_in_place([*self._pinned, *settings], self._lock):
            if not any(isinstance(each, Box) for each in values):
                for each in filter(is_linear_operator, copier.made):
                    _mend_dtype(each)
            yield value


def _copied(leaf: Any) -> object:
    if isinstance(leaf, Box) and not is_live(leaf):
        return leaf
    return leaf.copy() if is_sparse(leaf) else own_copy(leaf)


def _filled(gap: _Gap, values: Sequence[Any]) -> object:
    return gap.structure.build([own_copy(values[gap.position])])


def _mend_dtype(operator: Any) -> None:
    """SciPy took it from a product with tracked values, which it had turned into objects."""
    if vars(operator).get("dtype") == np.dtype(object):
        probe = np.zeros(operator.shape[1], np.int8)
        operator.dtype = np.result_type(operator.matvec(probe), np.float32)
