"""pandas' own code on tracked values, for all that `Labelled` does not compute itself.

It is given columns of objects, with a tracked number in each cell. pandas does not treat those just
as it does floats, so each call is made on the plain values too, and is refused if the two differ.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from gradrules.arrays.labelled import Labelled, Labels, UnsupportedError, has_labels, labelled
from gradrules.callstack import is_ours, is_rewritten, outside_frame, package_of
from gradrules.core.levels import Box, concrete, decide, top_trace
from gradrules.core.operands import as_array, is_inexact, is_number
from gradrules.core.values import Function, Plain
from gradrules.errors import GradRulesError, name_of
from gradrules.overdubbing.following import divert, meet
from gradrules.overdubbing.promotion import twin_or_self
from gradrules.tracked import TrackedArray

_INDEXERS = ("loc", "iloc", "at", "iat")
# By id: pandas' own objects that have tracked cells, such as a frame that also has text.
holding: dict[int, Any] = {}


def is_frame(value: object) -> bool:
    """Whether it is pandas data with tracked values."""
    return type(value) is Labelled or id(value) in holding


def _each(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_each(change, item) for item in value)
    if isinstance(value, dict):
        return {key: _each(change, item) for key, item in value.items()}
    return change(twin_or_self(value))


def involves(*values: object) -> bool:
    found: list[bool] = []
    _each(
        lambda v: found.append(isinstance(v, Box) or is_frame(v) or type(v) is PandasPair), values
    )
    return any(found)


def _cells(array: Any) -> Plain:
    if not issubclass(type(array), Box) or not is_inexact(array):
        return np.asarray(decide(array))
    cells, missing = np.full(array.shape, np.nan, object), decide(np.isnan(array))
    for index in np.ndindex(array.shape):
        if not missing[index]:  # pandas knows NaN by its type
            cells[index] = array[index]
    return cells


def _as_objects(value: Any) -> Any:
    if type(value) is Labelled:
        return value._labels.attach(_cells(value._data))
    if type(value) is PandasPair:
        return value._objects
    if has_labels(value):
        return _without_boxed_blocks(value)
    if isinstance(value, Box) and not is_inexact(value):
        return decide(value)
    return _cells(value) if isinstance(value, Box) and value.shape else value


def _columns(data: Any) -> list[Any]:
    return [data] if data.ndim == 1 else [data.iloc[:, i] for i in range(data.shape[1])]


def _without_boxed_blocks(data: Any) -> Any:
    """pandas takes a tracked array that one of its own operations makes for a block of floats."""
    columns = _columns(data)
    if not any(isinstance(column.values, Box) for column in columns):
        return data
    cells = [_cells(c.values) if isinstance(c.values, Box) else c.array for c in columns]
    if data.ndim == 1:
        return type(data)(cells[0], data.index, name=data.name)
    return type(data)(dict(enumerate(cells)), data.index).set_axis(data.columns, axis=1)


def _opened(data: Any, opening: Callable[[Any], Any]) -> Any:
    """A copy of a Series or DataFrame, with each box in it opened."""
    if data.ndim == 1:
        if data.dtype != object or not any(isinstance(cell, Box) for cell in data.array):
            return data.copy()
        cells = np.empty(len(data), object)
        for i, cell in enumerate(data.array):
            cells[i] = opening(cell)
        return type(data)(cells, data.index, name=data.name).infer_objects()
    result = data.copy()
    for i in range(data.shape[1]):
        result.isetitem(i, _opened(data.iloc[:, i], opening))
    return result


def _as_plain(value: Any) -> Any:
    if type(value) is Labelled:
        return value._labels.attach(np.array(concrete(value._data)))
    if type(value) is PandasPair:
        return value._plain
    return _opened(_as_objects(value), concrete) if has_labels(value) else concrete(value)


def _boxes(data: Any) -> list[Box]:
    return [x for c in _columns(data) if c.dtype == object for x in c.array if isinstance(x, Box)]


def _hold(data: Any) -> Any:
    if (trace := top_trace(_boxes(data))) is not None and id(data) not in holding:
        holding[id(data)] = data
        trace.at_end.append(functools.partial(_leave_plain, data, trace.open))
    return data


def _leave_plain(data: Any, opening: Callable[[Any], Any]) -> None:
    data._update_inplace(_opened(data, opening))
    holding.pop(id(data), None)
    _hold(data)


def _result(found: Any, plain: Any, what: str) -> Any:
    """What pandas found on objects, in the form that it gave on plain values, if the two agree."""
    plain = _as_plain(plain)  # a callback may have put tracked values into it
    if has_labels(plain):
        found = _as_objects(found)
        if not has_labels(found) or not _agree(_opened(found, concrete), plain):
            raise UnsupportedError(what)
        dtypes = {plain.dtype} if plain.ndim == 1 else set(plain.dtypes)
        if not _boxes(found):
            if any(type(cell) is Labelled for cell in found.to_numpy(object).flat):
                raise UnsupportedError(what)
            return plain
        if len(dtypes) > 1 or not isinstance(dtype := dtypes.pop(), np.dtype) or dtype.kind != "f":
            return _hold(found)
        return Labelled(as_array(found.to_numpy(object)).astype(dtype), Labels.of(plain))
    if is_number(plain):
        if not _agree(concrete(found := as_array(found)), plain):
            raise UnsupportedError(what)
        return found if isinstance(found, Box) else plain
    if type(plain) in (tuple, list) and len(plain) == len(found):
        return type(plain)(_result(a, b, what) for a, b in zip(found, plain, strict=True))
    if isinstance(plain, sys.modules["pandas"].Index) or isinstance(plain, (str, np.dtype)):
        if any(isinstance(label, Box) for label in np.ravel(np.asarray(found, object))):
            raise UnsupportedError("using tracked values as labels")
        return plain
    is_pandas = package_of(type(plain)) == "pandas" and not np.isscalar(plain)
    if (is_pandas and not sys.modules["pandas"].api.types.is_scalar(plain)) or callable(plain):
        return PandasPair(found, plain, what)
    return found


def _agree(found: Any, plain: Any) -> bool:
    if not has_labels(plain):
        return np.shape(found) == np.shape(plain) and np.allclose(found, plain, 1e-6, 0, True)
    testing = sys.modules["pandas"].testing
    check = testing.assert_series_equal if plain.ndim == 1 else testing.assert_frame_equal
    numbers = (plain if plain.ndim == 2 else plain.to_frame()).select_dtypes("number")
    scale = np.nanmax(np.append(np.abs(numbers).to_numpy(float), 0))
    try:
        check(found, plain, check_dtype=False, rtol=1e-5, atol=1e-9 * scale)
    except AssertionError:
        return False
    return True


def call_pandas(f: Function, what: str, /, *args: Any, **kwargs: Any) -> Any:
    """The first argument may be changed in place."""
    meet([value for value in (*args, *kwargs.values()) if type(value) is not PandasPair])
    given, options = _each(_as_objects, args), _each(_as_objects, kwargs)
    plain_args = _each(_as_plain, args)
    plain = f(*plain_args, **_each(_as_plain, kwargs))
    while True:
        try:
            found = f(*given, **options)
            break
        except Exception as error:
            if not _follow_culprit(error):
                raise UnsupportedError(what) from error
    if plain is None and args and has_labels(args[0]) | (type(args[0]) is PandasPair):
        _changed(args[0], given[0], plain_args[0], what)
    return _result(found, plain, what)


def _follow_culprit(error: BaseException | None) -> bool:
    """Have the function of pandas followed in which a tracked value was refused, if it is new.

    Following all of pandas would be slow. It raises its own errors from ours.
    """
    while error is not None:
        frames = [
            frame for frame, _ in traceback.walk_tb(error.__traceback__) if not is_ours(frame)
        ]
        if isinstance(error, GradRulesError) and frames and not is_rewritten(frame := frames[-1]):
            f = frame.f_globals.get(frame.f_code.co_name)
            if type(f) is FunctionType and f.__code__ is frame.f_code:
                return divert(f)
        error = error.__cause__ or error.__context__
    return False


def _changed(original: Any, found: Any, plain: Any, what: str) -> None:
    if type(original) is PandasPair:  # a method, or an indexer such as .loc
        raise UnsupportedError(f"{what} in place")
    if type(original) is Labelled:
        if id(new := _result(found, plain, what)) in holding:
            raise UnsupportedError(f"{what} with a column of another dtype")
        original._data, original._labels = labelled(new)._data, labelled(new)._labels
    elif has_labels(original):
        original._update_inplace(_as_objects(found))
        _hold(original)


class PandasPair:
    """An object of pandas', such as a group or a window, over objects and over plain values."""

    def __init__(self, objects: Any, plain: Any, what: str) -> None:
        self._objects, self._plain, self._what = objects, plain, what

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return call_pandas(getattr, f"{self._what}.{name}", self, name)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return call_pandas(operator.call, self._what, self, *args, **kwargs)

    def __getitem__(self, key: object) -> Any:
        return call_pandas(operator.getitem, self._what, self, key)

    def __setitem__(self, key: object, value: object) -> None:
        if not is_frame(getattr(self._objects, "obj", None)):
            raise UnsupportedError(f"assigning through {self._what}")
        set_through(self._objects.obj, self._objects.name, key, value)

    def __iter__(self) -> Any:
        return iter(call_pandas(list, self._what, self))


class FrameAttributes:
    """Those of pandas data with tracked values."""

    __slots__ = ("data",)

    def __init__(self, data: object) -> None:
        object.__setattr__(self, "data", data)

    def __getattribute__(self, name: str) -> Any:
        data = object.__getattribute__(self, "data")
        if callable(getattr(data.__class__, name, None)) and name not in _INDEXERS:
            return functools.partial(_call_method, data, name)
        if type(data) is Labelled:
            with contextlib.suppress(UnsupportedError):
                return getattr(data, name)
        return call_pandas(getattr, f".{name}", data, name)


def _call_method(data: object, name: str, /, *args: object, **kwargs: object) -> Any:
    if type(data) is Labelled and not kwargs.get("inplace"):
        with contextlib.suppress(UnsupportedError, TypeError):
            return getattr(data, name)(*_each(twin_or_self, args), **_each(twin_or_self, kwargs))

    def method(owner: object, /, *args: object, **kwargs: object) -> object:
        return getattr(owner, name)(*args, **kwargs)

    return call_pandas(method, f".{name}()", data, *args, **_with_scope(name, args, kwargs))


def call_function(f: Function, /, *args: object, **kwargs: object) -> Any:
    """A function, a class or a method of pandas."""
    kwargs = _with_scope(f.__name__, args, kwargs)
    if not involves(args, kwargs):
        return f(*args, **kwargs)
    if f is sys.modules["pandas"].Series and len(args) == 1 and not kwargs.get("dtype"):
        if type(data := twin_or_self(args[0])) is TrackedArray and is_inexact(data):
            return Labelled(data.copy(), Labels.of(f(concrete(data), **kwargs)))
    try:
        return call_pandas(f, f"{name_of(f)}()", *args, **kwargs)
    except UnsupportedError as error:
        if error.__cause__ is None or any(map(is_frame, args)):
            raise
        with contextlib.suppress(Exception):  # pandas may leave the work to the box's operators
            return f(*_each(twin_or_self, args), **_each(twin_or_self, kwargs))
        raise


def _with_scope(name: str, args: Sequence[object], kwargs: dict[str, Any]) -> dict[str, Any]:
    """`query` and `eval` look for variables in their caller's frame, which would be one of ours."""
    text = next((arg for arg in (*args, kwargs.get("expr")) if type(arg) is str), None)
    if name not in ("query", "eval") or text is None or "local_dict" in kwargs:
        return kwargs
    frame = outside_frame()
    scope = {**frame.f_globals, **frame.f_locals}
    return kwargs | {"local_dict": {n: scope[n] for n in re.findall(r"\w+", text) if n in scope}}


def set_through(data: Any, indexer: str | None, key: object, value: object) -> None:
    """`data.loc[key] = value` or `series[key] = value`, for an object of pandas' own."""
    objects, plain = _as_objects(data).astype(object), _as_plain(data)
    for copy, convert in ((plain, _as_plain), (objects, _as_objects)):
        target = copy if indexer is None else getattr(copy, indexer)
        target[_each(convert, key)] = _each(convert, value)
    if data.ndim == 2:
        for i in range(objects.shape[1]):
            if not _boxes(objects.iloc[:, i]):
                objects.isetitem(i, plain.iloc[:, i])
    data._update_inplace(objects if _boxes(objects) else plain)
    _hold(data)
