"""The values that users' code computes with while it is differentiated or traced.

They forward nothing to the value inside: each way out is listed here, and either keeps the
derivative, has none to keep, or raises.
"""

from __future__ import annotations

import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from gradrules.arrays import callers, labelled, views
from gradrules.arrays.methods import ArrayMethods, NumPyMethods, ScalarMethods
from gradrules.arrays.protocols import call_function, call_ufunc, store
from gradrules.core.containers import COMMON_LEAVES
from gradrules.core.levels import Box, Trace, concrete, decide, is_tracked
from gradrules.core.operands import as_operand, computes_as_an_array, dtype_of
from gradrules.core.operation import operation
from gradrules.errors import EscapeError, NoRuleError

T = TypeVar("T")
_SIMPLE = {float, int, np.float64}
_COMPARISONS = {operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne}
_PASSING_NAN = {operator.add, operator.sub, operator.mul, operator.truediv}
_HAVE_SHORTCUTS = {function: operation(function) for function in (np.sum, np.roll)}
_KEEP = "or gr.stop_gradient(x) if no derivative should pass"


def _binary(ufunc: np.ufunc, python: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    op = operation(ufunc)

    def method(self: Tracked, other: Any) -> Any:
        if self._is_python:
            result = method(self._as(python=False), other)
            is_python = type(other) in (float, int, bool) or getattr(other, "_is_python", 0) is True
            return _as_pythons(result) if is_python else result
        trace, args = self._trace, (other, self) if reflected else (self, other)
        if op.rules is None and (result := trace.shortcut(op, args)) is not None:
            return result
        kind = type(other)
        if (kind in _SIMPLE and other == other) or (
            (kind is TrackedScalar or kind is TrackedArray) and other._trace is trace
        ):
            if op.rules is None and op.builtin is not None:
                return trace.process_operator(op, python, args)
        elif not isinstance(other, Box) and kind is not np.ndarray:
            if kind in _SIMPLE and python in _PASSING_NAN and type(self) is TrackedScalar:
                caller = sys._getframe(1)
                if callers.is_pandas(caller) or callers.is_pandas(caller.f_back):
                    return other  # in a column of objects, pandas would not skip a tracked NaN
            if kind is complex and trace.made_object_arrays and type(self) is TrackedScalar:
                if python not in _COMPARISONS and is_tracked(self):
                    callers.check_complex(self, sys._getframe(1))
            if labelled.has_labels(other):
                return labelled.call_ufunc(ufunc, *args)
            if not computes_as_an_array(other) or (ufunc is np.multiply and _repeats(self, other)):
                return _with_foreign(python, self, other, reflected)
        return op(as_operand(args[0]), as_operand(args[1]))

    return method


def _as_pythons(result: Any) -> Any:
    """What an operator gives on Python's floats. Their bools add up, as in (x > 0) - (x < 0)."""
    if dtype_of(result).kind != "b":
        return result._as(python=True) if isinstance(result, Box) else result
    if isinstance(result, Box) and result._trace.records:
        return result._trace.as_python_number(result)  # type: ignore[attr-defined]
    return bool(result)


def _repeats(count: Any, items: Any) -> bool:
    """Whether this is `[0.0] * n`."""
    return isinstance(items, (list, tuple)) and isinstance(count, numbers.Integral)


def _with_foreign(python: Any, box: Any, other: Any, reflected: bool) -> Any:
    """An operator whose other operand is no number or array."""
    if python in _COMPARISONS and (other is None or isinstance(other, str)):
        mine = concrete(box)  # the answer is the same for every value
    elif python in _COMPARISONS or not is_tracked(box):
        mine = decide(box)
    elif isinstance(other, numbers.Rational):
        mine, other = box, float(other)
    elif (
        type(box) is TrackedScalar
        or hasattr(type(other), "__array_ufunc__")
        or getattr(other, "__array_priority__", 0) > 0
    ):
        return NotImplemented
    else:
        mine = np.asarray(box)  # NumPy gives such an object one element at a time
    return python(other, mine) if reflected else python(mine, other)


def _unary(ufunc: np.ufunc, python: Callable[[Any], Any]) -> Any:
    op = operation(ufunc)

    def method(self: Tracked) -> Any:
        if self._is_python:
            return _as_pythons(method(self._as(python=False)))
        if op.rules is None and op.builtin is not None:
            result = self._trace.shortcut(op, (self,))
            return self._trace.process_operator(op, python, (self,)) if result is None else result
        return op(self)

    return method


def _in_place(python: Callable[[Any, Any], Any]) -> Any:
    def method(self: Any, other: Any) -> Any:
        result = python(self, other)
        if type(result) is not TrackedArray and labelled.has_labels(result):
            # The array is written to, and the name is bound to a Series, as in pandas.
            result = labelled.labelled(result)
            return labelled.Labelled(store(self, result._data).copy(), result._labels)
        return store(self, result)

    return method


class Tracked(Box, NumPyMethods):
    """A number or array that is being differentiated. As an annotation, it demands one."""

    __slots__ = ()
    __array_priority__ = 1000.0
    __pandas_priority__ = 5000

    if not TYPE_CHECKING:

        @property
        def __class__(self):
            # Code that asks isinstance(x, np.ndarray) must take the path that the plain call takes.
            return type(concrete(self))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs and (op := operation(ufunc)).rules is None:
            if (result := self._trace.shortcut(op, inputs)) is not None:
                return result
        return call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if (op := _HAVE_SHORTCUTS.get(function)) is not None and op.rules is None and not kwargs:
            if (result := self._trace.shortcut(op, args)) is not None:
                return result
        return call_function(function, self, args, kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        """With SCIPY_ARRAY_API set, SciPy takes only what claims its own NumPy namespace."""
        package, found, _ = str(sys._getframe(1).f_globals.get("__name__")).partition(".common.")
        return sys.modules.get(f"{package}.numpy", np) if found else np

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        callers.check_conversion(sys._getframe(1))
        if not is_tracked(self):
            return self._as_plain(lambda box: np.array(decide(box), dtype), copy, dtype)
        if dtype is not None and np.dtype(dtype).kind in "biu":
            return np.array(decide(self), dtype)
        if dtype is not None and np.dtype(dtype).kind != "O":
            raise self._trace.refuse(
                f"a tracked value was converted to a plain {np.dtype(dtype)} array, or written "
                "into one, so its derivative would be lost. Wrap your function in gr.overdub. Or "
                "make arrays to fill with np.zeros_like(x), join values with np.stack, and give a "
                "function that is not NumPy's a rule with @gr.grad."
            )
        if concrete(self).dtype.kind == "c":
            raise EscapeError(
                "a complex tracked value cannot go into np.array or np.asarray, where NumPy would "
                "take its .real and .imag wrongly. Wrap your function in gr.overdub, or use "
                "np.stack."
            )
        self._trace.made_object_arrays = True
        return self._as_plain(_objects, copy, None)

    def _as_plain(self, contents: Callable[[Any], Any], copy: bool | None, dtype: Any) -> Any:
        return contents(self)

    def _plain(self, how: str, fix: str) -> Any:
        """The value, if it has no derivative to lose."""
        if is_tracked(self):
            raise self._trace.refuse(
                str(self._trace.closed or f"{how} would drop a derivative. {fix}")
            )
        return decide(self)

    def __float__(self) -> float:
        if callers.is_formatting(sys._getframe(1)):
            return float(self._shown())  # "%.3f" % x makes text, as format(x) does
        if is_tracked(self):
            callers.check_statistic(sys._getframe(1))
        return float(
            self._plain(
                "converting a tracked value to a float, as float(x), math.sin(x) and "
                "plain_array[i] = x do,",
                "Wrap your function in gr.overdub. Or use NumPy's function in place of math's, "
                f"np.zeros_like(x) for an array to fill, {_KEEP}.",
            )
        )

    def __complex__(self) -> complex:
        return complex(
            self._plain("complex(x) of a tracked value", f"Use gr.overdub, x + 0j, {_KEEP}.")
        )

    def __bool__(self) -> bool:
        return bool(decide(self if concrete(self).__class__ is np.bool_ else self != 0))

    def __int__(self) -> int:
        return int(decide(np.trunc(self)))

    def __index__(self) -> int:
        operator.index(concrete(self))  # a float is refused before it can become a guard
        return operator.index(decide(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain("pickling a tracked value", f"Keep it here, {_KEEP}.").__reduce_ex__(2)

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy("K")

    def __repr__(self) -> str:
        return f"{'Tracked' if is_tracked(self) else 'Traced'}({concrete(self)!r})"

    def __str__(self) -> str:
        return str(self._shown())

    def __format__(self, spec: str) -> str:
        return format(self._shown(), spec)

    def _shown(self) -> Any:
        # Text can be returned or parsed again, so under `prepare` making it is a decision.
        return decide(self) if self._trace.closed is None else concrete(self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    __neg__ = _unary(np.negative, operator.neg)
    __pos__ = _unary(np.positive, operator.pos)
    __abs__ = _unary(np.absolute, operator.abs)
    __invert__ = _unary(np.invert, operator.invert)
    __lt__ = _binary(np.less, operator.lt)
    __le__ = _binary(np.less_equal, operator.le)
    __gt__ = _binary(np.greater, operator.gt)
    __ge__ = _binary(np.greater_equal, operator.ge)
    __eq__ = _binary(np.equal, operator.eq)
    __ne__ = _binary(np.not_equal, operator.ne)

    if TYPE_CHECKING:

        def __add__(self, other: Any) -> Any: ...

        __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = __add__
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __add__
        __rpow__ = __rmatmul__ = __add__


class TrackedScalar(Tracked, ScalarMethods, Generic[T]):
    """A tracked number. `TrackedScalar[np.float32]` also demands a dtype.

    It has no `__len__` or `__getitem__`: with either, NumPy takes it for a sequence and hides our
    errors behind its own.
    """

    __slots__ = ("_is_python", "_node")
    shape = ()
    ndim = 0
    size = 1

    def __init__(self, value: Any, trace: Trace, node: Any) -> None:
        self._value, self._trace, self._node = value, trace, node
        self._is_python = False

    def _as(self, python: bool) -> Any:
        twin: Any = TrackedScalar(self._value, self._trace, self._node)
        twin._is_python = python and self._trace.differentiates  # `prepare` has real ones
        return twin

    def _snapshot(self) -> Any:
        return self._as(python=False) if self._is_python else self

    @property
    def dtype(self) -> np.dtype[Any]:
        # The mean of an object array ends in `result.dtype.type(result)`, which must not be float.
        if sys._getframe(1).f_globals.get("__name__") in callers.RETYPING_MODULES:
            return np.dtype(object)
        return dtype_of(self)

    def __hash__(self) -> int:
        return hash(self._plain("using a tracked value as a key", f"Do not cache on it, {_KEEP}."))

    def __round__(self, ndigits: int | None = None) -> Any:
        return int(np.rint(self)) if ndigits is None else np.round(self, ndigits)

    def __trunc__(self) -> int:
        return int(self)

    def __floor__(self) -> int:
        return int(np.floor(self))

    def __ceil__(self) -> int:
        return int(np.ceil(self))

    def copy(self, order: str = "C") -> Any:
        return self


class TrackedArray(Tracked, ArrayMethods, Generic[T]):
    """A tracked array. `TrackedArray[np.float32]` also demands a dtype."""

    __slots__ = (
        *("_exposed", "_frozen", "_positions", "_scratch", "_slot", "_version", "_view"),
        *("_dtype", "_shape"),
    )
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, value: Any, trace: Trace, node: Any) -> None:
        self._value, self._trace, self._slot = value, trace, node
        self._shape, self._dtype = value.shape, value.dtype
        self._version = 0
        self._view: Any = None
        self._positions = self._exposed = None
        self._frozen: Any = None
        self._scratch = False

    def _relabel(self, value: Any) -> None:
        raise NoRuleError(
            "the shape or dtype of a tracked array cannot be assigned. Write x = x.reshape(shape) "
            "or x = x.astype(dtype)."
        )

    shape: Any = property(operator.attrgetter("_shape"), _relabel)
    dtype: Any = property(operator.attrgetter("_dtype"), _relabel)

    @property
    def _node(self) -> Any:
        if self._view is not None and self._version != self._view.root._version:
            views.refresh(self)
        return self._slot

    @_node.setter
    def _node(self, node: Any) -> None:
        self._slot = node

    def _open(self) -> Any:
        if self._view is not None and self._version != self._view.root._version:
            views.refresh(self)
        return self._value

    def _snapshot(self) -> Any:
        root = self if self._view is None else self._view.root
        if not concrete(root).flags.writeable:
            return self
        if self._frozen is None or self._frozen[0] != root._version:
            copy = np.copy(self)
            concrete(copy).setflags(False)
            self._frozen = (root._version, copy)
        return self._frozen[1]

    def _as_plain(self, contents: Callable[[Any], Any], copy: bool | None, dtype: Any) -> Any:
        if copy or (dtype is not None and dtype != self.dtype):
            return contents(self)
        return views.expose(self, contents)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return len(concrete(self))

    def __iter__(self) -> Iterator[Any]:
        iter(concrete(self))
        return (views.getitem(self, i) for i in range(self.shape[0]))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __getitem__(self, index: Any) -> Any:
        return views.getitem(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        views.write(self, index, value)


def _objects(value: Any) -> Any:
    """An object array of the tracked scalars in a tracked value."""
    array = np.empty_like(concrete(value), object)
    for index in np.ndindex(value.shape):
        array[index] = value[index] if isinstance(value, TrackedArray) else value
    return array


def box(value: Any, trace: Trace, node: Any) -> Any:
    kind = type(value)
    if kind is np.ndarray or kind is TrackedArray:
        return TrackedArray(value, trace, node)
    return TrackedScalar(value, trace, node)


for _name, _ufunc in {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}.items():
    _python = getattr(operator, f"__{_name}__")
    setattr(Tracked, f"__{_name}__", _binary(_ufunc, _python))
    setattr(Tracked, f"__r{_name}__", _binary(_ufunc, _python, reflected=True))
    setattr(TrackedArray, f"__i{_name}__", _in_place(_python))

COMMON_LEAVES.update((TrackedArray, TrackedScalar))
