"""`math`, `cmath` and Python's and NumPy's number types, for tracked values."""

import cmath
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.arrays.methods import as_python
from gradrules.core import builtin
from gradrules.core.containers import map_leaves
from gradrules.core.levels import Box, concrete, recording_trace
from gradrules.core.operands import as_array, first_box

_WITH_A_DOMAIN = set("sqrt log log2 log10 log1p asin acos acosh atanh pow exp gamma fmod".split())
_MAY_RAISE = _WITH_A_DOMAIN | set("sin cos tan sinh cosh expm1 exp2 lgamma remainder ldexp".split())


def _scalar(value: Any, dtype: Any) -> Any:
    value = as_array(value)
    if isinstance(value, np.ndarray):
        value = np.reshape(value, ())[()]
    return value if value.dtype == dtype else value.astype(dtype)


def _declare(original: Any, formula: Callable[..., Any], dtype: Any) -> None:
    @builtin.composite(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        # The original raises its own errors, as for a value outside its domain.
        recorder, name = recording_trace(), original.__name__
        operands = [_scalar(arg, dtype) for arg in args]
        if recorder is not None and recorder.checks and name in _MAY_RAISE and not kwargs:
            result = recorder.call_strictly(original, args, lambda: formula(*operands))
        else:
            original(*map_leaves(concrete, args), **map_leaves(concrete, kwargs))
            result = formula(*operands, **kwargs)
            if recorder is not None and name in _WITH_A_DOMAIN:
                bool(np.isfinite(result))  # a guard, so that a program does not pass the error by
        return as_python(result) if isinstance(result, Box) else result


def _special(name: str) -> Callable[..., Any]:
    def call(x: Any) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(x)

    return call


def _log(x: Any, base: Any = None) -> Any:
    return np.log(x) if base is None else np.log(x) / np.log(base)


def _is_close(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> bool:
    allowed = np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)
    allowed = np.where(np.isfinite(allowed), allowed, np.inf if np.isinf(abs_tol) else 0)
    return bool(np.isclose(a, b, 0, allowed))


_SHARED: dict[str, Any] = {
    **{name: getattr(np, name) for name in "sqrt exp log10 sin cos tan sinh cosh tanh".split()},
    **{name: getattr(np, name) for name in "asin acos atan asinh acosh atanh".split()},
    **{
        name: lambda x, name=name: bool(getattr(np, name)(x))
        for name in ("isnan", "isinf", "isfinite")
    },
    "log": _log,
    "isclose": _is_close,
}
_REAL: dict[str, Any] = {
    **{name: getattr(np, name) for name in "atan2 cbrt copysign degrees radians exp2".split()},
    **{name: getattr(np, name) for name in "expm1 fabs fmod log1p log2 modf pow nextafter".split()},
    **{name: _special(name) for name in ("erf", "erfc", "gamma")},
    "lgamma": _special("gammaln"),
    "hypot": lambda *sides: functools.reduce(np.hypot, sides[1:], abs(sides[0])),
    "remainder": lambda x, y: x - np.rint(x / y) * y,
    "ldexp": lambda x, n: np.ldexp(x, int(n)),
    "frexp": lambda x: (np.frexp(x)[0], int(np.frexp(x)[1])),
    "fma": lambda x, y, z: x * y + z,
}
for _name, _formula in (_SHARED | _REAL).items():
    if hasattr(math, _name):
        _declare(getattr(math, _name), _formula, np.float64)
_COMPLEX: dict[str, Any] = {"phase": np.angle, "polar": lambda z: (abs(z), np.angle(z))}
for _name, _formula in (_SHARED | _COMPLEX).items():
    _declare(getattr(cmath, _name), _formula, np.complex128)
_declare(cmath.rect, lambda r, phase: r * np.exp(1j * phase), np.float64)
_declare(float, lambda x: x, np.float64)
_declare(
    complex, lambda real=0.0, imag=None: real if imag is None else real + 1j * imag, np.complex128
)

# These take iterables, so the boxes in a generator cannot be seen beforehand.
builtin.composite(math.fsum, hides_boxes=True)(
    lambda terms: (
        np.sum(as_array(items).astype(float))
        if first_box(items := list(terms)) is not None
        else math.fsum(items)
    )
)
builtin.composite(math.dist)(lambda p, q: np.linalg.norm(as_array(p) - as_array(q)))

for _type in (np.float16, np.float32, np.float64, np.longdouble, np.complex64, np.complex128):
    builtin.composite(_type)(lambda value, to=_type: as_array(value).astype(to))
