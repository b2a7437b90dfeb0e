"""The methods and attributes of `ndarray`, each spelled as the NumPy function that does its job."""

from typing import TYPE_CHECKING, Any

import numpy as np

from gradrules.levels import concrete


def _sequence(values: tuple[Any, ...]) -> Any:
    """`f(2, 3)` and `f((2, 3))` mean the same."""
    return values[0] if len(values) == 1 else values


def _calling(function: Any) -> Any:
    return lambda self, /, *args, **kwargs: function(self, *args, **kwargs)


class NumPyMethods:
    __slots__ = ()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def T(self: Any) -> Any:
        return np.transpose(self)

    @property
    def real(self: Any) -> Any:
        return np.real(self)

    @property
    def imag(self: Any) -> Any:
        return np.imag(self)

    @property
    def itemsize(self) -> int:
        return np.asarray(concrete(self)).itemsize

    @property
    def nbytes(self) -> int:
        return np.asarray(concrete(self)).nbytes

    def copy(self: Any, order: Any = "C") -> Any:
        return np.copy(self, order=order)

    def astype(self: Any, dtype: Any, *, copy: bool = True) -> Any:
        return np.astype(self, dtype, copy=copy)

    def reshape(self: Any, *shape: Any, **kwargs: Any) -> Any:
        return np.reshape(self, _sequence(shape), **kwargs)

    def transpose(self: Any, *axes: Any) -> Any:
        return np.transpose(self, _sequence(axes) if axes else None)

    def flatten(self: Any, order: Any = "C") -> Any:
        return np.copy(np.ravel(self, order))

    conj = conjugate = _calling(np.conjugate)


for _name in "all any argmax argmin clip cumsum dot max mean min prod ravel round sum".split():
    setattr(NumPyMethods, _name, _calling(getattr(np, _name)))
