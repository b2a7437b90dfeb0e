"""What a pandas Series or DataFrame becomes when it is combined with a tracked value.

pandas aligns on labels, skips NaN and divides by n - 1, so a bare array would give other values
than the plain call. pandas is never imported: if one of its objects is here, it is loaded.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from gradrules.arrays import callers, views
from gradrules.core.levels import Box, concrete, decide
from gradrules.core.operands import HoldsArray, as_array, as_operand, dtype_of, is_inexact, shape_of
from gradrules.core.values import Function, Plain
from gradrules.errors import NoRuleError, name_of

FIX = "Convert the columns with .to_numpy(), and compute on the arrays."


class UnsupportedError(NoRuleError, AttributeError):
    """Something that pandas can do and `Labelled` cannot. `hasattr` takes it for missing."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} is not supported on pandas data with tracked values. {FIX}")


def has_labels(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return type(value) is Labelled or (
        pandas is not None and issubclass(type(value), (pandas.Series, pandas.DataFrame))
    )


class Labels(str):
    """The axes of a Series or DataFrame.

    A string, because the checks on results know that no derivative hides in one.
    """

    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    def __new__(cls, *_: object) -> Labels:
        return super().__new__(cls, "labels")

    def __init__(self, axes: list[Any], name: object = None) -> None:
        self.axes, self.name, self.shape = axes, name, tuple(map(len, axes))

    @staticmethod
    def of(plain: Any) -> Labels:
        return Labels(plain.axes, plain.name if plain.ndim == 1 else None)

    def attach(self, array: Plain) -> Any:
        if len(self.axes) == 1:
            return sys.modules["pandas"].Series(array, self.axes[0], name=self.name)
        return sys.modules["pandas"].DataFrame(array, *self.axes)

    @functools.cached_property
    def positions(self) -> Any:
        """Each element's flat index. What pandas does to these shows where it moves elements."""
        return self.attach(np.arange(np.prod(self.shape)).reshape(self.shape))

    def equals(self, other: Labels) -> bool:
        return self.shape == other.shape and all(
            a.equals(b) for a, b in zip(self.axes, other.axes, strict=True)
        )


def labelled(value: Any) -> Labelled:
    if type(value) is Labelled:
        return value
    dtypes = [value.dtype] if value.ndim == 1 else value.dtypes
    if not all(isinstance(dtype, np.dtype) for dtype in dtypes) and value.isna().any(axis=None):
        raise UnsupportedError("a nullable column that holds pd.NA")
    return Labelled(as_array(value.to_numpy()), Labels.of(value))


def _result(data: Any, labels: Labels) -> Any:
    """A plain mask becomes pandas' own object, so that it can index other data."""
    if labels is None:
        return Labelled(data, labels)
    if shape_of(data) != labels.shape:
        raise ValueError(f"a result of shape {shape_of(data)} does not fit labels {labels.shape}")
    plain = not isinstance(data, Box) and not is_inexact(data)
    return labels.attach(data) if plain else Labelled(data, labels)


def elementwise(function: Callable[..., Any], *args: Any, align: bool = False) -> Any:
    """`function` of the arguments' data, with their labels."""
    parts = [labelled(arg) if has_labels(arg) else as_operand(arg) for arg in args]
    # A cotangent has no labels of its own: they are those of the value that it belongs to.
    known = [p for p in parts if type(p) is Labelled and p._labels is not None]
    labels: Any = max(known, key=lambda p: p.ndim)._labels if known else None
    for part in known:
        if not part._labels.equals(Labels(labels.axes[-part.ndim :])):
            if not align or len(parts) != 2 or known[0].ndim != known[1].ndim:
                raise UnsupportedError("this operation on different labels")
            left, right = known[0]._labels.positions.align(known[1]._labels.positions)
            return elementwise(function, known[0]._gather(left), known[1]._gather(right))
        if part.ndim == len(labels.axes) and part._labels.name != labels.name:
            labels = Labels(labels.axes)
    with np.errstate(all="ignore"):
        result = function(*[p._data if type(p) is Labelled else p for p in parts])
    if type(result) is tuple:
        return tuple(_result(part, labels) for part in result)
    return _result(result, labels)


def _weakly(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    """To pandas' operators, NumPy's scalars are Python's: they do not widen a column."""
    scalar, column = (b, a) if shape_of(a) else (a, b)
    if not shape_of(scalar) and is_inexact(column) and dtype_of(scalar).kind in "fiu":
        if dtype_of(scalar) != (narrow := np.finfo(column.dtype).dtype):
            scalar = as_array(scalar).astype(narrow)
            a, b = (column, scalar) if shape_of(a) else (scalar, column)
    return ufunc(a, b)


def _matmul(a: object, b: Any) -> Any:
    left, right = (labelled(x)._labels.axes if has_labels(x) else None for x in (a, b))
    if left and right and not left[-1].equals(right[0]):
        raise UnsupportedError("a matrix product over different labels")
    result = np.matmul(as_operand(a), as_operand(b))
    if not result.shape or all(len(axes or ()) < 2 for axes in (left, right)):
        return result
    rows, columns = (left or [None])[:-1], (right or [None])[1:]
    pandas = sys.modules["pandas"]
    if result.ndim == 2 and not (left and right):
        rows = rows or [pandas.RangeIndex(len(result))]
        columns = columns or [pandas.RangeIndex(result.shape[1])]
    return _result(result, Labels(rows + columns))


def call_ufunc(ufunc: Any, *inputs: Any, **options: Any) -> Any:
    if options or (ufunc is not np.matmul and getattr(ufunc, "signature", True) is not None):
        raise UnsupportedError(f"{name_of(ufunc)}{' with options' if options else ''}")
    if ufunc is np.matmul:
        return _matmul(*inputs)
    function = functools.partial(_weakly, ufunc) if ufunc in _ARITHMETIC.values() else ufunc
    return elementwise(function, *inputs, align=ufunc not in _COMPARISONS.values())


def call_function(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A NumPy function, which either calls its argument's method or converts it to an array."""
    name = function.__name__
    name = {"amax": "max", "amin": "min", "around": "round"}.get(name, name)
    if name == "clip" and args and not has_labels(args[0]):
        return elementwise(functools.partial(np.clip, **kwargs), *args)
    if name in CALL_METHODS and args and has_labels(args[0]):
        if name == "clip":
            names = {"a_min": "lower", "min": "lower", "a_max": "upper", "max": "upper"}
            kwargs = {names.get(key, key): value for key, value in kwargs.items()}
        elif name != "round":
            if len(args) > 2:
                raise UnsupportedError(f"{name_of(function)} with options by position")
            kwargs = ({"axis": None} if len(args) == 1 else {}) | kwargs
            kwargs = ({"ddof": 0} if name in ("std", "var") else {}) | kwargs
        return getattr(labelled(args[0]), name)(*args[1:], **kwargs)
    if name not in _CONVERTING:
        raise UnsupportedError(name_of(function))
    return function(*_bare(args), **{key: _bare(value) for key, value in kwargs.items()})


def _bare(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_bare, value))
    return labelled(value)._data if has_labels(value) else value


def _as_pandas(value: Any) -> Any:
    """A key or an option, in a form that pandas can read."""
    if type(value) is tuple:
        return tuple(map(_as_pandas, value))
    return value._labels.attach(decide(value._data)) if type(value) is Labelled else decide(value)


class Indexer:
    """`.loc`, `.iloc`, `.at` or `.iat`, for reading."""

    def __init__(self, owner: Labelled, name: str) -> None:
        self._owner, self._name = owner, name

    def __getitem__(self, key: Any) -> Any:
        if any(map(callable, key if type(key) is tuple else (key,))):
            raise UnsupportedError("indexing with a function")
        positions = self._owner._labels.positions
        indexer = getattr(positions, self._name) if self._name else positions
        return self._owner._gather(indexer[_as_pandas(key)])

    def __setitem__(self, key: object, value: object) -> None:
        raise UnsupportedError("assigning to elements")


# A dataclass, so that whatever looks into containers for tracked values finds the one in here.
@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Labelled(HoldsArray):
    """An array with the labels of a Series or DataFrame. It follows pandas, or raises."""

    _data: Any
    _labels: Labels
    __array_priority__ = 2000.0
    __pandas_priority__ = 6000

    if not TYPE_CHECKING:

        @property
        def __class__(self):
            pandas = sys.modules["pandas"]
            return pandas.Series if len(shape_of(self._data)) == 1 else pandas.DataFrame

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_data", "_labels") or self._labels is None:
            raise AttributeError(name)
        positions = self._labels.positions
        if positions.ndim == 2 and name in positions.columns and not hasattr(type(positions), name):
            return self[name]
        # A traced mask and a finished result can be pandas' own; a traced number would be guarded.
        if (isinstance(self._data, Box) and is_inexact(self._data)) or not hasattr(positions, name):
            raise UnsupportedError(f".{name}")
        return getattr(_as_pandas(self), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return call_ufunc(function, *inputs, **options)

    def __array_function__(self, function: object, types: object, args: Any, kwargs: Any) -> Any:
        return call_function(function, args, kwargs)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        self._keep_from_pandas()
        return np.array(self._data, dtype, copy=copy)

    def _as_operand(self) -> Any:
        return self._data

    def _keep_from_pandas(self) -> None:
        """It would take the elements by position, and not see their NaN."""
        if isinstance(self._data, Box) and is_inexact(self._data) and callers.is_pandas(depth=2):
            raise UnsupportedError("putting a result into a Series or DataFrame")

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Any]:
        self._keep_from_pandas()
        items: Iterable[Any] = self.tolist() if self.ndim == 1 else self._labels.axes[1]
        return iter(items)

    def __contains__(self, key: object) -> bool:
        return key in self._labels.axes[-1]

    def __bool__(self) -> bool:
        return bool(self._labels.positions)

    def __getitem__(self, key: object) -> Any:
        return Indexer(self, "")[key]

    __setitem__ = Indexer.__setitem__

    def __repr__(self) -> str:
        return repr(self._labels.attach(concrete(self._data)) if self._labels else self._data)

    def __str__(self) -> str:
        return str(_as_pandas(self) if self._labels else self._data)

    def _gather(self, positions: Any) -> Any:
        """The elements at `positions`, with its labels, and NaN where it has NaN."""
        flat = np.reshape(self._data, -1)
        if not has_labels(positions):
            return flat[int(positions)]
        found = positions.to_numpy(float)
        missing = np.isnan(found)
        data = flat[np.where(missing, 0, found).astype(np.intp)]
        data = np.where(missing, np.nan, data) if missing.any() else data
        return _result(data, Labels.of(positions))

    def _reduce(self, name: str, axis: object = 0, skipna: bool = True, **options: Any) -> Any:
        options = {key: value for key, value in options.items() if value is not None}
        if name in ("std", "var"):
            options.setdefault("ddof", 1)
        if extra := set(options) - {"ddof"}:
            raise UnsupportedError(f".{name}({extra.pop()}=...)")
        skips = skipna and is_inexact(self._data)
        if name in ("any", "all"):
            data = self.fillna(float(name == "all"))._data if skips else self._data
            function = getattr(np, name)
        else:
            data, function = self._data, getattr(np, f"nan{name}" if skips else name)
        if self.ndim == 1 and axis in (0, None, "index"):
            return function(data, **options)
        # pandas checks the axis, and its versions differ on what None means.
        if not has_labels(form := getattr(self._labels.positions, name)(axis=axis)):
            return function(data, **options)
        return _result(function(data, int(axis in (1, "columns")), **options), Labels.of(form))

    def _accumulate(self, name: str, axis: object = 0) -> Any:
        data = getattr(np, f"nan{name}")(self._data, int(axis in (1, "columns")))
        if is_inexact(data):
            data = np.where(np.isnan(self._data), np.nan, data)
        return _result(data, self._labels)

    def _move(self, name: str, /, *args: object, **kwargs: Any) -> Any:
        if extra := set(kwargs) - {"n", "periods", "axis", "index", "labels", "ascending", "drop"}:
            raise UnsupportedError(f".{name}({extra.pop()}=...)")
        if len(args) > 1 or (name == "reset_index" and not kwargs.get("drop")):
            raise UnsupportedError(f".{name}() with these arguments")
        return self._gather(getattr(self._labels.positions, name)(*args, **kwargs))

    def _update(self, ufunc: Function, other: Any) -> Labelled:
        result = labelled(call_ufunc(ufunc, self, other))
        if not result._labels.equals(self._labels):
            raise UnsupportedError("an in-place operator on different labels")
        self._data = result._data
        return self

    def to_numpy(self, dtype: object = None, copy: bool = False) -> Any:
        data = self._data.astype(self._data.dtype if dtype is None else dtype, copy=copy)
        return views.read_only(data) if data is self._data else data

    def tolist(self) -> Any:
        return self._data.tolist()

    def copy(self, deep: bool = True) -> Labelled:
        return Labelled(self._data, self._labels)  # the data is replaced, never written to

    def astype(self, dtype: object) -> Any:
        return _result(self._data.astype(dtype), self._labels)

    def round(self, decimals: int = 0) -> Any:
        return _result(np.round(self._data, decimals), self._labels)

    def isna(self) -> Any:
        return np.isnan(self)

    def notna(self) -> Any:
        return ~self.isna()

    def count(self, axis: object = 0) -> Any:
        return self.notna().sum(axis=axis)

    def dropna(self) -> Any:
        return self[self.notna() if self.ndim == 1 else self.notna().all(axis=1)]

    def fillna(self, value: object) -> Any:
        return self.mask(self.isna(), value)

    def where(self, cond: Any, other: Any = np.nan) -> Any:
        if any(np.ndim(x) not in (0, self.ndim) for x in (cond, other)):
            raise UnsupportedError("broadcasting in .where(), .mask(), .fillna() or .clip()")
        return elementwise(lambda x, keep, y: np.where(keep, x, y), self, cond, other)

    def mask(self, cond: Any, other: Any = np.nan) -> Any:
        return self.where(np.logical_not(cond), other)

    def clip(self, lower: Any = None, upper: Any = None) -> Any:
        if lower is not None and upper is not None and np.ndim(lower) == np.ndim(upper) == 0:
            swap = lower > upper
            lower, upper = np.where(swap, upper, lower), np.where(swap, lower, upper)
        result = self.copy()
        for bound, limit in ((lower, np.fmax), (upper, np.fmin)):  # a NaN bound is no bound
            result = result if bound is None else elementwise(limit, result, bound)
        return labelled(result).where(self.notna())

    def diff(self, periods: int = 1) -> Any:
        return self - self.shift(periods)

    shape = property(lambda self: self._data.shape)
    ndim = property(lambda self: self._data.ndim)
    size = property(lambda self: self._data.size)
    dtype = property(lambda self: self._data.dtype)
    empty = property(lambda self: not self._data.size)
    index = property(lambda self: self._labels.axes[0])
    columns = property(lambda self: self._labels.positions.columns)
    name = property(lambda self: self._labels.positions.name)
    T = property(lambda self: self._move("transpose"))
    values = property(to_numpy)
    to_list, isnull, notnull = tolist, isna, notna


_ARITHMETIC = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power},
}
_COMPARISONS = {
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}
CALL_METHODS = set("all any clip cumprod cumsum max mean min prod round std sum var".split())
_CONVERTING = set(
    """
    allclose append array_equal atleast_1d atleast_2d average bincount column_stack concatenate
    convolve copy corrcoef correlate count_nonzero cov diag diff digitize dot dstack ediff1d einsum
    empty_like expand_dims flatnonzero full_like gradient histogram hstack inner interp isclose
    iscomplexobj isin kron lstsq median meshgrid nanargmax nanargmin nancumprod nancumsum nanmax
    nanmean nanmedian nanmin nanpercentile nanprod nanquantile nanstd nansum nanvar ndim norm
    ones_like outer pad percentile polyfit polyval ptp quantile ravel roll select shape sinc size
    solve sort stack tensordot tile trapezoid unique unwrap vander vdot vstack where zeros_like
    """.split()
)


def _define(name: str, function: Callable[..., Any], *first: object) -> None:
    setattr(
        Labelled, name, lambda self, /, *args, **kwargs: function(self, *first, *args, **kwargs)
    )


for _name, _ufunc in {**_ARITHMETIC, **_COMPARISONS, "matmul": np.matmul}.items():
    _define(f"__{_name}__", functools.partial(call_ufunc, _ufunc))
    _define(f"__r{_name}__", lambda self, ufunc, other: call_ufunc(ufunc, other, self), _ufunc)
for _name, _ufunc in _ARITHMETIC.items():
    _define(_name, functools.partial(call_ufunc, _ufunc))
    _define(f"__i{_name}__", Labelled._update, _ufunc)
for _name in ("abs", "neg", "pos", "invert"):
    _define(f"__{_name}__", functools.partial(elementwise, getattr(operator, _name)))
for _name in "all any max mean median min prod std sum var".split():
    _define(_name, Labelled._reduce, _name)
for _name in ("cumprod", "cumsum"):
    _define(_name, Labelled._accumulate, _name)
for _name in "head reindex reset_index shift sort_index tail transpose".split():
    _define(_name, Labelled._move, _name)
for _name in ("at", "iat", "iloc", "loc"):
    setattr(Labelled, _name, property(functools.partial(Indexer, name=_name)))
_define("abs", abs)
_define("dot", _matmul)
_define("div", operator.truediv)
