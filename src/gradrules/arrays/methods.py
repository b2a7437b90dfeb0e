"""The methods and attributes of `ndarray`, each spelled as the NumPy function that does its job."""

import operator
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike

from gradrules.arrays.flat import ArrayFlags, FlatIterator
from gradrules.core.levels import Box, Recorder, concrete, decide, is_tracked, note_layout
from gradrules.core.operands import as_array, as_operand, dtype_of, is_inexact, shape_of
from gradrules.core.operation import operation
from gradrules.core.values import Array, Function, Operand
from gradrules.errors import EscapeError, NoRuleError

Order = Literal["K", "A", "C", "F"] | None
_STOP = "Apply it to gr.stop_gradient(x) if no derivative should pass, or give the caller a rule."
_AS_A_KEY = (
    "If the bytes are the key of a cache, a cached result would have no derivative: use code that "
    "does not cache, or a rule such as gr.finite_difference_rule()."
)


class HiddenAttributeError(EscapeError, AttributeError):
    """An attribute that would drop a derivative. `hasattr` takes it for a missing one."""


def _sequence(values: tuple[Any, ...]) -> Any:
    """`f(2, 3)` and `f((2, 3))` mean the same."""
    return values[0] if len(values) == 1 else values


def _calling(function: Function) -> Function:
    return lambda self, /, *args, **kwargs: function(self, *args, **kwargs)


def _on_value(name: str, fix: str = _STOP) -> Function:
    """A method whose result cannot carry a derivative."""

    def method(self: Any, /, *args: object, **kwargs: object) -> object:
        return getattr(self._plain(f"x.{name}() of a tracked value", fix), name)(*args, **kwargs)

    return method


def _refused(name: str, fix: str) -> Function:
    def method(self: object, /, *args: object, **kwargs: object) -> NoReturn:
        error = EscapeError if is_tracked(self) else NoRuleError
        raise error(f"x.{name}() changes an array in a way that cannot be followed. {fix}")

    return method


def _laid_out(value: Any) -> Any:
    """The plain value, for a question about its memory."""
    note_layout()
    value = concrete(value)
    return value if hasattr(value, "strides") else np.asarray(value)[()]


def as_python(number: Any) -> object:
    """What stands for `number.item()`. Python's floats are doubles."""
    if not is_inexact(number):
        return np.asarray(decide(number)).item()
    wide = np.promote_types(dtype_of(number), float)
    if isinstance(number._trace, Recorder):
        return number._trace.as_python_number(number.astype(wide))
    return (number if wide == dtype_of(number) else number.astype(wide))._as(python=True)


def python_round(a: Any, decimals: int) -> np.float64:
    """Python rounds the exact decimal expansion, where NumPy rounds a product."""
    return np.float64(round(float(a), decimals))


def round_as_python(number: Any, decimals: int) -> object:
    found = operation(python_round).bind(as_array(number), decimals=operator.index(decimals))
    return as_python(found) if isinstance(found, Box) else float(found)


class _Mixin:
    """What the methods here rely on from the tracked class that they are mixed into."""

    __slots__ = ()

    if TYPE_CHECKING:
        _locked: bool

        def __getattr__(self, name: str) -> Any: ...
        def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any: ...
        def __getitem__(self, index: object) -> Any: ...
        def __iter__(self) -> Iterator[Any]: ...
        def __setitem__(self, index: object, value: object) -> None: ...


class NumPyMethods(_Mixin):
    """What arrays and NumPy's scalars have in common."""

    __slots__ = ()
    device = "cpu"

    @property
    def T(self) -> Array:
        return np.transpose(self)

    @property
    def real(self) -> Array:
        return np.real(self)

    @real.setter
    def real(self, value: Operand) -> None:
        self.real[...] = value  # type: ignore[index]

    @property
    def imag(self) -> Array:
        return np.imag(self)

    @imag.setter
    def imag(self, value: Operand) -> None:
        if dtype_of(self).kind != "c":
            raise TypeError("array does not have imaginary part to set")
        self.imag[...] = value  # type: ignore[index]

    @property
    def flat(self) -> Any:
        return FlatIterator(self if isinstance(self, np.ndarray) else np.copy(self))

    @flat.setter
    def flat(self, value: Operand) -> None:
        self.flat[:] = value

    @property
    def itemsize(self) -> int:
        return dtype_of(self).itemsize

    @property
    def nbytes(self) -> int:
        return np.asarray(concrete(self)).nbytes

    @property
    def strides(self) -> object:
        return _laid_out(self).strides

    @property
    def flags(self) -> object:
        return ArrayFlags(self) if type(plain := _laid_out(self)) is np.ndarray else plain.flags

    @property
    def base(self) -> object:
        _laid_out(self)
        view = getattr(self, "_view", None)
        return None if view is None else view.root

    @property
    def data(self) -> object:
        if is_tracked(self):
            raise HiddenAttributeError(f"x.data would drop a derivative. {_STOP}")
        return np.asarray(self).data

    def copy(self, order: Order = "C") -> Array:
        return np.copy(self, order=order)

    def astype(
        self,
        dtype: DTypeLike,
        order: Any = "K",
        casting: Any = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Any:
        if casting != "unsafe":  # NumPy raises what it would; only "same_value" reads the values
            plain = decide(self) if casting == "same_value" else np.empty(0, dtype_of(self))
            np.asarray(plain).astype(dtype, casting=casting)
        result = np.astype(self, dtype, copy=copy)  # type: ignore[call-overload]
        if order in ("K", None) or not self.shape:
            return result
        flags = _laid_out(self).flags
        if order == "A":
            order = "F" if flags.f_contiguous else "C"
        return result if result is self and flags[order.upper()] else np.copy(result, order=order)

    def view(self, dtype: DTypeLike | None = None, type: type | None = None) -> object:
        if dtype is np.ndarray:
            dtype, type = None, dtype
        if type in (None, np.ndarray) and (dtype is None or dtype_of(self) == dtype):
            return self[...] if isinstance(self, np.ndarray) else self
        given = [option for option in (dtype, type) if option is not None]
        return self._reinterpreted("view", *given)

    def getfield(self, dtype: type, offset: int = 0) -> object:
        return self._reinterpreted("getfield", dtype, offset)

    def _reinterpreted(self, name: str, *args: object) -> object:
        def contents(box: Any) -> Any:
            fix = f"Use x.astype(dtype), x.real or x.imag. {_STOP}"
            plain = np.array(box._plain(f"x.{name}() of a tracked value's bytes", fix))
            return getattr(plain if isinstance(box, np.ndarray) else plain[()], name)(*args)

        return self._as_plain(contents, None, None)

    def byteswap(self, inplace: bool = False) -> object:
        if inplace:
            _refused("byteswap", "Leave out inplace=True.")(self)
        return _on_value("byteswap")(self)

    def setflags(
        self, write: bool | None = None, align: bool | None = None, uic: bool | None = None
    ) -> None:
        writeable = np.asarray(concrete(self)).flags.writeable
        if align is not None or uic or (write and not writeable):
            raise NoRuleError(
                "these flags of a tracked array cannot be changed. Leave them as they are, and "
                "write to a copy if it is read-only."
            )
        if write is not None and isinstance(self, np.ndarray):
            self._locked = not write  # not on its memory, which a trace would take for a snapshot

    def to_device(self, device: Literal["cpu"], /, *, stream: None = None) -> Self:
        np.empty(0).to_device(device, stream=stream)
        return self

    def item(self, *index: Any) -> Any:
        if not index and self.size != 1:
            raise ValueError("can only convert an array of size 1 to a Python scalar")
        if not index and not isinstance(self, np.ndarray):
            return as_python(self)
        where = _sequence(index) if index else 0
        return as_python(self[where] if type(where) is tuple else self.flat[where])

    def tolist(self) -> object:
        if not is_inexact(self):
            return np.asarray(decide(self)).tolist()
        return [part.tolist() for part in self] if self.shape else self.item()

    def reshape(self, *shape: Any, **kwargs: Any) -> Array:
        return np.reshape(self, _sequence(shape), **kwargs)

    def transpose(self, *axes: Any) -> Array:
        return np.transpose(self, _sequence(axes) if axes else None)

    def flatten(self, order: Order = "C") -> Array:
        return np.copy(np.ravel(self, order))

    def compress(self, condition: Any, *args: Any, **kwargs: Any) -> Any:
        return np.compress(condition, self, *args, **kwargs)

    def choose(self, *choices: Any, **kwargs: Any) -> Any:
        return np.choose(self, _sequence(choices), **kwargs)

    def clip(
        self,
        min: Operand | None = None,
        max: Operand | None = None,
        out: Any = None,
        **kwargs: Any,
    ) -> Any:
        return np.clip(self, min, max, out=out, **kwargs)

    def conjugate(self, out: Any = None, /) -> Array:
        return self if out is None and dtype_of(self).kind != "c" else np.conjugate(self, out)

    conj = conjugate
    resize = _refused("resize", "Write x = np.resize(x, shape) or x = x.reshape(shape).")
    setfield = _refused("setfield", "Assign to x[...], x.real or x.imag.")


class ScalarMethods(_Mixin):
    __slots__ = ()

    as_integer_ratio, hex = _on_value("as_integer_ratio"), _on_value("hex")
    fromhex = np.float64.fromhex
    if sys.version_info >= (3, 14):
        from_number = np.float64.from_number

    def is_integer(self) -> bool:
        return bool(np.isfinite(self) and self - np.floor(self) == 0)


class ArrayMethods(_Mixin):
    __slots__ = ()

    argpartition, dot, put = _calling(np.argpartition), _calling(np.dot), _calling(np.put)

    @property
    def mT(self) -> Array:
        return np.matrix_transpose(self)

    @property
    def ctypes(self) -> object:
        if is_tracked(self) or concrete(self).flags.writeable:
            raise HiddenAttributeError(
                "x.ctypes would let foreign code read or write this array unseen. Call that code "
                "in a function with @gr.grad, @gr.primitive or @gr.nondifferentiable."
            )
        _laid_out(self)
        return decide(self).ctypes

    def fill(self, value: Operand) -> None:
        if shape_of(value := as_operand(value)):
            raise ValueError("setting an array element with a sequence.")
        self[...] = value

    def sort(self, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, operator.index(axis), *args, **kwargs)

    def partition(self, kth: Any, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = np.partition(self, kth, operator.index(axis), *args, **kwargs)


_FORWARDED = """
    all any argmax argmin argsort cumprod cumsum diagonal max mean min nonzero prod ravel repeat
    round searchsorted squeeze std sum swapaxes take trace var
"""
for _name in _FORWARDED.split():
    setattr(NumPyMethods, _name, _calling(getattr(np, _name)))
for _name in ("dump", "dumps", "tobytes", "tofile", "tostring"):
    if hasattr(np.ndarray, _name):
        setattr(NumPyMethods, _name, _on_value(_name, f"{_STOP} {_AS_A_KEY}"))
for _name in ("fill", "put", "sort"):
    setattr(ScalarMethods, _name, _refused(_name, "This is a scalar: make it an array first."))

# NumPy computes these on an object array by calling each element's method of the same name.
_CALLED_ON_OBJECTS = """
    arccos arccosh arcsin arcsinh arctan arctan2 arctanh cbrt cos cosh deg2rad degrees exp exp2
    expm1 fabs fmod hypot log log10 log1p log2 logical_xor rad2deg radians rint sin sinh sqrt tan
    tanh
"""
for _name in _CALLED_ON_OBJECTS.split():
    setattr(ScalarMethods, _name, _calling(getattr(np, _name)))
