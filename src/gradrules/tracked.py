"""The values that users' code computes with while it is differentiated or traced.

They forward nothing to the value inside: each way out is listed here, and either keeps the
derivative, has none to keep, or raises.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np

from gradrules.arrays import callers, mixed, objects, views
from gradrules.arrays.methods import ArrayMethods, NumPyMethods, ScalarMethods, round_as_python
from gradrules.arrays.protocols import call_function, call_ufunc
from gradrules.core.containers import COMMON_LEAVES
from gradrules.core.handlers import watch_handlers
from gradrules.core.levels import Box, Trace, concrete, decide, is_tracked
from gradrules.core.operands import dtype_of
from gradrules.core.operation import operation
from gradrules.core.values import DType, Function, Plain
from gradrules.errors import EscapeError, NoRuleError, overdub_advice

T = TypeVar("T")
_PYTHON_CLASS = {np.float64: float, np.complex128: complex}
_KEEP = "or gr.stop_gradient(x) if no derivative should pass"


def _binary(ufunc: np.ufunc, python: Function, reflected: bool = False) -> Function:
    """The method for an operator, such as `__add__` from `np.add` and `operator.add`.

    It takes a short path for an ordinary number or a box of the same trace, unless a user has
    declared a rule for the ufunc. `arrays/mixed.py` has every other case.
    """
    op = operation(ufunc)

    def method(self: Tracked, other: Any) -> Any:
        if self._is_python:
            return mixed.operate_as_python(method, python, self, other, reflected)
        if op.rules is None:
            trace, args = self._trace, (other, self) if reflected else (self, other)
            if op.is_smooth_ufunc and (result := trace.shortcut(op, args)) is not None:
                return result
            # A NaN may come from pandas, which `mixed` looks out for.
            if (type(other) in mixed.NUMBER_TYPES and other == other) or trace.owns(other):
                return trace.process_operator(op, python, args)
        return mixed.operate(op, python, self, other, reflected)

    return method


def _ordering(ufunc: np.ufunc, python: Function) -> Function:
    compare = _binary(ufunc, python)

    def method(self: Tracked, other: object) -> object:
        if self._trace.made_object_arrays:
            objects.check_ordering(self, other)
        return compare(self, other)

    return method


def _unary(ufunc: np.ufunc, python: Function) -> Function:
    op = operation(ufunc)

    def method(self: Tracked) -> Any:
        if self._is_python:
            return mixed.python_result(method(self._as(python=False)))
        if op.rules is not None:
            return op.call((self,), {})
        if op.is_smooth_ufunc and (result := self._trace.shortcut(op, (self,))) is not None:
            return result
        return self._trace.process_operator(op, python, (self,))

    return method


def _in_place(python: Function) -> Function:
    return lambda self, other: mixed.store_result(self, python(self, other))


class Tracked(Box, NumPyMethods):
    """A number or array that is being differentiated. As an annotation, it demands one."""

    __slots__ = ()
    __array_priority__ = 1000.0
    __pandas_priority__ = 5000

    if not TYPE_CHECKING:

        @property
        def __class__(self):
            # Code that asks isinstance(x, np.ndarray) must take the path that the plain call takes.
            kind = type(concrete(self))
            return _PYTHON_CLASS.get(kind, kind) if self._is_python else kind

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, /, *inputs: object, **kwargs: Any
    ) -> object:
        if method == "__call__" and not kwargs and (op := operation(ufunc)).is_smooth_ufunc:
            if op.rules is None and (result := self._trace.shortcut(op, inputs)) is not None:
                return result
        return call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(
        self, function: Function, types: object, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        return call_function(function, self, args, kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> object:
        return callers.array_namespace()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        callers.check_conversion()
        if not is_tracked(self):
            return self._as_plain(lambda box: np.array(decide(box), dtype), copy, dtype)
        if dtype is not None and np.dtype(dtype).kind in "biu":
            if np.dtype(dtype).kind == "b":
                np.not_equal(self, 0)  # for the trace to see
            return np.array(decide(self), dtype)
        if dtype is not None and np.dtype(dtype).kind != "O":
            raise self._trace.refuse(
                f"a tracked value was converted to a plain {np.dtype(dtype)} array, or written "
                f"into one, so its derivative would be lost. {overdub_advice()} Or "
                "make arrays to fill with np.zeros_like(x), join values with np.stack, and give a "
                "function that is not NumPy's a rule with @gr.grad."
            )
        if concrete(self).dtype.kind == "c":
            raise EscapeError(
                "a complex tracked value cannot go into np.array or np.asarray, where NumPy would "
                f"take its .real and .imag wrongly. {overdub_advice()} Or use np.stack."
            )
        self._trace.made_object_arrays = self._trace.made_object_arrays or overdub_advice()
        watch_handlers()
        return self._as_plain(_objects, copy, None)

    def _as_plain(
        self, contents: Callable[[Any], Any], copy: bool | None, dtype: DType | None
    ) -> Any:
        """`contents(self)`, as the result of a conversion. An array's follows later writes."""
        return contents(self)

    def _plain(self, how: str, fix: str) -> Any:
        """The value, if it has no derivative to lose."""
        if is_tracked(self):
            raise self._trace.refuse(
                str(self._trace.closed or f"{how} would drop a derivative. {fix}")
            )
        return decide(self)

    def __float__(self) -> float:
        if callers.is_formatting():
            return float(self._shown())  # "%.3f" % x makes text, as format(x) does
        if math.prod(self.shape) != 1:
            float(concrete(self))  # NumPy's own error, which code may catch to tell an array
        if is_tracked(self):
            callers.check_statistic()
        return float(
            self._plain(
                "converting a tracked value to a float, as float(x), math.sin(x) and "
                "plain_array[i] = x do,",
                f"{overdub_advice()} Or use NumPy's function in place of math's, "
                f"np.zeros_like(x) for an array to fill, {_KEEP}.",
            )
        )

    def __complex__(self) -> complex:
        if math.prod(self.shape) != 1:
            complex(concrete(self))  # NumPy's own error, as above
        return complex(
            self._plain("complex(x) of a tracked value", f"{overdub_advice()} Or x + 0j, {_KEEP}.")
        )

    def __bool__(self) -> bool:
        if self._trace.made_object_arrays:
            objects.check_truth(self)
        return bool(decide(self if concrete(self).__class__ is np.bool_ else self != 0))

    def __int__(self) -> int:
        return int(decide(np.trunc(self)))

    def __index__(self) -> int:
        operator.index(concrete(self))  # a float is refused before it can become a guard
        return operator.index(decide(self))

    def __array_wrap__(self, array: Any, context: object = None, scalar: bool = False, /) -> Any:
        return array[()] if scalar and array.shape == () else array

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._plain("pickling a tracked value", f"Keep it here, {_KEEP}.").__reduce_ex__(2)

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Any:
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

    def __divmod__(self, other: object) -> tuple[Any, ...]:
        return self // other, self % other

    def __rdivmod__(self, other: object) -> tuple[Any, Any]:
        return other // self, other % self

    __neg__ = _unary(np.negative, operator.neg)
    __pos__ = _unary(np.positive, operator.pos)
    __abs__ = _unary(np.absolute, operator.abs)
    __invert__ = _unary(np.invert, operator.invert)
    __lt__ = _ordering(np.less, operator.lt)
    __le__ = _ordering(np.less_equal, operator.le)
    __gt__ = _ordering(np.greater, operator.gt)
    __ge__ = _ordering(np.greater_equal, operator.ge)
    __eq__ = _binary(np.equal, operator.eq)
    __ne__ = _binary(np.not_equal, operator.ne)

    if TYPE_CHECKING:

        def __add__(self, other: Any) -> Any: ...

        __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = __add__
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __add__
        __rpow__ = __rmatmul__ = __add__


class TrackedScalar(Tracked, ScalarMethods, Generic[T]):
    """A tracked number. `TrackedScalar[np.float32]` also demands a dtype.

    It has no `__len__` or `__getitem__`: with either, Python and NumPy would take it for a
    sequence. Only overdubbed code can index it.
    """

    __slots__ = ("_is_python", "_node")
    _plain_class = np.inexact
    shape = ()
    ndim = 0
    size = 1

    def __init__(self, value: object, trace: Trace, node: object) -> None:
        self._value, self._trace, self._node = value, trace, node
        self._is_python = False

    def _as(self, python: bool) -> Any:
        same: Any = TrackedScalar(self._value, self._trace, self._node)
        # The boxes of `prepare` need no flag, as they hold real Python numbers.
        same._is_python = python and (self._trace.differentiates or self._trace.has_members)
        if self._trace.fingerprints:
            same._origins = getattr(self, "_origins", {})
        return same

    def _snapshot(self) -> Any:
        return self._as(python=False) if self._is_python else self

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(object) if callers.is_retyping() else dtype_of(self)

    def __hash__(self) -> int:
        return hash(self._plain("using a tracked value as a key", f"Do not cache on it, {_KEEP}."))

    def __round__(self, ndigits: int | None = None) -> object:
        if ndigits is None:
            return int(np.rint(self))
        is_python = isinstance(self, float) and not isinstance(self, np.generic)
        return round_as_python(self, ndigits) if is_python else np.round(self, ndigits)

    def __trunc__(self) -> int:
        return int(self)

    def __floor__(self) -> int:
        return int(np.floor(self))

    def __ceil__(self) -> int:
        return int(np.ceil(self))

    def copy(self, order: object = "C") -> Self:
        return self


class TrackedArray(Tracked, views.ArrayBox, ArrayMethods, Generic[T]):
    """A tracked array. `TrackedArray[np.float32]` also demands a dtype."""

    __slots__ = ()
    _plain_class = np.ndarray
    __hash__ = None  # type: ignore[assignment]

    def _relabel(self, value: object) -> None:
        raise NoRuleError(
            "the shape or dtype of a tracked array cannot be assigned. Write x = x.reshape(shape) "
            "or x = x.astype(dtype)."
        )

    shape: Any = property(operator.attrgetter("_shape"), _relabel)
    dtype: Any = property(operator.attrgetter("_dtype"), _relabel)

    def _as_plain(
        self, contents: Callable[[Any], Any], copy: bool | None, dtype: DType | None
    ) -> Any:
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

    def __delitem__(self, index: object) -> None:
        raise ValueError("cannot delete array elements")

    def __contains__(self, value: object) -> bool:
        return bool(np.any(self == value))

    def __getitem__(self, index: object) -> Any:
        return views.getitem(self, index)

    def __setitem__(self, index: object, value: object) -> None:
        views.write(self, index, value)


def _objects(value: Any) -> Plain:
    """An object array of the tracked scalars in a tracked value."""
    array = np.empty_like(concrete(value), object)
    for index in np.ndindex(value.shape):
        array[index] = value[index] if isinstance(value, TrackedArray) else value
    return array


def box(value: Any, trace: Trace, node: object) -> Any:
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
