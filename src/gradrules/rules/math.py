"""`math`, `cmath` and Python's and NumPy's number types, for tracked values."""

import cmath
import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.arrays.methods import as_python, python_round
from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.containers import map_leaves
from gradrules.core.levels import Box, concrete, decide, is_mapping, recording_trace
from gradrules.core.operands import as_array, first_box
from gradrules.core.operation import operation
from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import spread
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.ir import Step
from gradrules.rules.numpy.norms import scaled_norm
from gradrules.traces.watchful import Watchful

_WITH_A_DOMAIN = set("sqrt log log2 log10 log1p asin acos acosh atanh pow exp gamma fmod".split())
_MAY_RAISE = _WITH_A_DOMAIN | set("sin cos tan sinh cosh expm1 exp2 lgamma remainder ldexp".split())


def _scalar(value: Any, dtype: Any) -> Any:
    value = as_array(value)
    if isinstance(value, np.ndarray):
        value = np.reshape(value, ())[()]
    dtype = dtype or (np.complex128 if value.dtype.kind == "c" else np.float64)
    return value if value.dtype == dtype else value.astype(dtype)


def _check_types(original: Any, args: tuple[Any, ...]) -> None:
    """Raise Python's own TypeError, which code may catch to tell a number from a sequence."""
    for arg in args:
        if not isinstance(concrete(arg), (float, int)):
            with contextlib.suppress(ValueError, ArithmeticError):  # the values may be examples
                original(*map_leaves(_plain_operand, args))
            return


def _plain_operand(value: Any) -> Any:
    """A box holds NumPy's complex number in place of Python's, and only NumPy's casts to float."""
    return complex(concrete(value)) if value.__class__ is complex else concrete(value)


def _to_python(result: Any) -> Any:
    return as_python(result) if isinstance(result, Box) else result


def _declare(original: Any, formula: Callable[..., Any], dtype: Any) -> None:
    """Spell a function of Python's numbers as a formula in NumPy's scalars of this dtype."""

    @builtin.composite(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        """The original is called too, since it raises where the formula gives NaN or infinity.

        Under `vmap` that waits for such a result, and under `prepare` each replay must do it.
        """
        recorder, name = recording_trace(), original.__name__
        _check_types(original, args)
        operands = [_scalar(arg, dtype) for arg in args]
        if name in _MAY_RAISE and is_mapping():
            with np.errstate(all="ignore"):
                result = formula(*operands, **kwargs)
            if not np.isfinite(result):  # in every member, or they would have parted
                original(*map_leaves(decide, stop_gradient(args)), **kwargs)
        elif recorder is not None and recorder.checks and name in _MAY_RAISE and not kwargs:
            result = recorder.call_strictly(original, args, lambda: formula(*operands))
        else:
            original(*map_leaves(concrete, args), **map_leaves(concrete, kwargs))
            result = formula(*operands, **kwargs)
            if recorder is not None and name in _WITH_A_DOMAIN:
                bool(np.isfinite(result))  # a guard, so that a program does not pass the error by
        return _to_python(result)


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


def _in_c(template: str) -> Callable[..., GraphNode]:
    def lower(low: Lowering, step: Step, *args: Any) -> GraphNode:
        out = step.outputs[0]
        return low.map(template, out.dtype, *[low.operand(x, out.dtype) for x in args])

    return lower


def _exactly(name: str, *args: Any) -> Any:
    """Python's own result, or NaN in place of its error, which the caller has dealt with."""
    try:
        return np.float64(getattr(math, name)(*args))
    except (ValueError, OverflowError):
        return np.float64(np.nan)


@operation
def remainder(x: Any, y: Any) -> Any:
    return _exactly("remainder", x, y)


@builtin.scalar_rule(remainder, lower=_in_c("remainder({0}, {1})"))
def _remainder(r: Any, x: Any, y: Any) -> Any:
    return 1, np.rint((r - x) / y)


@operation
def fma(x: Any, y: Any, z: Any) -> Any:
    return _exactly("fma", x, y, z)


@builtin.scalar_rule(fma, lower=_in_c("fma({0}, {1}, {2})"))
def _fma(r: Any, x: Any, y: Any, z: Any) -> Any:
    return y, x, 1


@operation
def from_parts(real: Any, imag: Any) -> Any:
    """Unlike `real + 1j * imag`, it keeps infinities, and the sign of zero that picks a branch."""
    return np.complex128(complex(real, imag))


@builtin.scalar_rule(from_parts)
def _from_parts(z: Any, real: Any, imag: Any) -> Any:
    return 1, np.complex128(1j)


def _complex(real: Any = 0.0, imag: Any = None) -> Any:
    real, imag = (None if x is None else _scalar(x, None) for x in (real, imag))
    if imag is None:
        return real.astype(complex)
    is_of_parts = real.dtype.kind == imag.dtype.kind == "f"
    return from_parts.bind(real, imag) if is_of_parts else real + 1j * imag


def _nextafter(x: Any, y: Any, *, steps: Any = None) -> Any:
    if steps is not None:
        raise unsupported(math.nextafter, "the argument steps")
    return np.nextafter(x, y)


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
    **{name: getattr(np, name) for name in "expm1 fabs fmod log1p log2 modf pow".split()},
    **{name: _special(name) for name in ("erf", "erfc", "gamma")},
    "lgamma": _special("gammaln"),
    "hypot": lambda *sides: functools.reduce(np.hypot, sides[1:], abs(sides[0])),
    "remainder": remainder.bind,
    "ldexp": lambda x, n: np.ldexp(x, min(max(int(n), -(2**16)), 2**16)),
    "frexp": lambda x: (np.frexp(x)[0], int(np.frexp(x)[1])),
    "fma": fma.bind,
    "nextafter": _nextafter,
}
for _name, _formula in (_SHARED | _REAL).items():
    if hasattr(math, _name):
        _declare(getattr(math, _name), _formula, np.float64)
_COMPLEX: dict[str, Any] = {"phase": np.angle, "polar": lambda z: (abs(z), np.angle(z))}
for _name, _formula in (_SHARED | _COMPLEX).items():
    _declare(getattr(cmath, _name), _formula, np.complex128)
_declare(cmath.rect, lambda r, phase: r * np.exp(1j * phase), np.float64)
_declare(float, lambda x: x, np.float64)
_declare(complex, _complex, None)
builtin.constant(math.ulp)
builtin.constant(python_round, compares=Watchful.rounding)


@operation
def fsum(terms: Any) -> Any:
    return np.float64(math.fsum(terms.tolist()))


@builtin.grad(fsum, pull_mask=lambda live, terms: (spread(live, terms.shape),))
def _fsum(terms: Any) -> Any:
    return fsum.bind(terms), lambda g: (spread(g, terms.shape),)


@operation
def sumprod(p: Any, q: Any) -> Any:
    return np.float64(vars(math)["sumprod"](p.tolist(), q.tolist()))


@builtin.grad(sumprod)
def _sumprod(p: Any, q: Any) -> Any:
    return sumprod.bind(p, q), lambda g: (g * q, g * p)


def _of_iterables(original: Any, formula: Callable[..., Any], general: Any = None) -> None:
    """The boxes in a generator cannot be seen beforehand. `general` serves other kinds of terms."""

    @builtin.composite(original, hides_boxes=True)
    def call(*iterables: Any) -> Any:
        lists = [x if isinstance(x, Box) and len(x.shape) == 1 else list(x) for x in iterables]
        if first_box(lists) is None:
            return original(*lists)
        plain = original(*map_leaves(concrete, lists))  # for its errors
        if general is not None and type(plain) not in (float, np.float64):
            return general(*lists)
        vectors = [np.ravel(as_array(items)).astype(float) for items in lists]
        return _to_python(formula(*vectors)) if vectors[0].size else plain


_of_iterables(math.fsum, fsum.bind)
_of_iterables(math.dist, lambda p, q: scaled_norm.bind(p - q))
_of_iterables(vars(math).get("sumprod"), sumprod.bind, lambda p, q: sum(map(operator.mul, p, q)))

for _type in (np.float16, np.float32, np.float64, np.longdouble, np.complex64, np.complex128):
    builtin.composite(_type)(lambda value, to=_type: as_array(value).astype(to))
