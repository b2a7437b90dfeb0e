"""Sums, products, quotients and powers, and the parts of complex numbers."""

import math
import operator
from typing import Any

import numpy as np

from gradrules.arrays.views import bind_view
from gradrules.core import builtin
from gradrules.core.levels import Box, concrete, is_tracked
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk, conjugate
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.ir import Step, Var
from gradrules.program.passes.simplifying import alike, first_argument, uniform
from gradrules.rules.numpy import slopes
from gradrules.traces.kinks import Kinked
from gradrules.traces.watchful import Watchful


def pointwise(live: Any, *args: Any, **options: Any) -> tuple[Any, ...]:
    """The `pull_mask` of an elementwise function that has a `@grad` rule."""
    return (live,) * len(args)


def widened(x: Any, y: Any) -> Any:
    """An argument in the result's dtype, so that a narrower one costs the partial no accuracy."""
    return x if x.dtype == y.dtype else x * y.dtype.type(1)


@builtin.scalar_rule(np.add, linear=True, operator=operator.add, c={"fi": "{0} + {1}"})
def _add(y: Any, a: Any, b: Any) -> Any:
    return 1, 1


@builtin.scalar_rule(np.subtract, linear=True, operator=operator.sub, c={"fi": "{0} - {1}"})
def _subtract(y: Any, a: Any, b: Any) -> Any:
    return 1, -1


@builtin.scalar_rule(np.negative, linear=True, operator=operator.neg, c={"fi": "-{0}"})
def _negative(y: Any, x: Any) -> Any:
    return -1


@builtin.scalar_rule(np.positive, linear=True, simplify=first_argument, c={"fi": "{0}"})
def _positive(y: Any, x: Any) -> Any:
    return 1


def _over_one(step: Step) -> object:
    # Multiplying an infinite complex number by 1 gives NaN.
    is_real = step.outputs[0].dtype.kind != "c"
    return step.args[0] if is_real and uniform(step.args[1]) == 1 else None


def _simplify_divide(step: Step) -> object:
    """The reciprocal of a power of two is exact, and a product takes far less time."""
    a, b = step.args
    is_number = type(b) in (int, float) and 1 < abs(b) < 2**100
    if is_number and not step.kwargs and type(a) is Var and a.shape and a.dtype.char in "fd":
        if abs(math.frexp(b)[0]) == 0.5:
            step.op, step.args = np.multiply, [a, 1 / b]
            return None
    return _over_one(step)


def _times_one(step: Step) -> object:
    is_real = step.outputs[0].dtype.kind != "c"
    return step.args[1] if is_real and uniform(step.args[0]) == 1 else _over_one(step)


@builtin.scalar_rule(
    np.multiply, multilinear=True, operator=operator.mul, simplify=_times_one, c={"fi": "{0} * {1}"}
)
def _multiply(y: Any, a: Any, b: Any) -> Any:
    return b, a


@builtin.scalar_rule(
    np.divide, linear_in=(0,), operator=operator.truediv, simplify=_simplify_divide, c="{0} / {1}"
)
def _divide(y: Any, a: Any, b: Any) -> Any:
    if type(y) is type(b) is np.float64:  # cheaper than putting them off
        return 1 / b, -y / b
    return Thunk(lambda: 1 / widened(b, y)), Thunk(lambda: -y / b)


@builtin.scalar_rule(np.reciprocal, c="1 / {0}")
def _reciprocal(y: Any, x: Any) -> Any:
    return -y * y


@builtin.scalar_rule(np.square, c={"fi": "{0} * {0}"})
def _square(y: Any, x: Any) -> Any:
    return 2 * x


@builtin.scalar_rule(np.sqrt, exponent=lambda x: 0.5, c="sqrt#({0})")
def _sqrt(y: Any, x: Any) -> Any:
    return 0.5 / y


@builtin.scalar_rule(np.cbrt, c="cbrt#({0})")
def _cbrt(y: Any, x: Any) -> Any:
    return (1 / 3) / (y * y)


def _simplify_power(step: Step) -> object:
    if uniform(step.args[1]) != 2 or not alike(step.args[0], step.outputs[0]):
        return _over_one(step)
    step.op, step.args = np.square, step.args[:1]
    return None


def _lower_power(low: Lowering, step: Step, *args: Any, **kwargs: Any) -> GraphNode:
    def product(n: int) -> str:
        return "{0}" if n == 1 else f"({product(n // 2)} * {product(n - n // 2)})"

    dtype, n = low.loop_of(step)[1][0], uniform(args[1])
    if n == 0.5:
        template = "sqrt({0})"
    elif n is not None and 0 < abs(n) <= 16 and n == int(n):
        template = product(int(n)) if n > 0 else f"1 / {product(-int(n))}"
    else:
        return low.elementwise(step, *args)
    return low.map(template, dtype, low.operand(args[0], dtype), shape=step.outputs[0].shape)


@builtin.scalar_rule(
    np.power,
    exponent=lambda a, b: b,
    operator=operator.pow,
    simplify=_simplify_power,
    c="pow#({0}, {1})",
    lower=_lower_power,
)
def _power(y: Any, a: Any, b: Any) -> Any:
    def in_base() -> Any:
        n = widened(b, y)
        if not isinstance(n, Box) and not n.shape and n != 0:
            return 2 * widened(a, y) if n == 2 else n * a ** (n - 1)
        # a**0 is constant, also where a**-1 is infinite.
        if is_tracked(n):
            return n * np.where((a == 0) & (n == 0), 1, a) ** (n - 1)
        return n * a ** np.where(n == 0, 0, n - 1)

    def in_exponent() -> Any:
        return y * np.log(np.where(y == 0, 1, widened(a, y)))

    if type(b) is np.float64 and b == 2:  # the usual power, which needs no care
        return 2.0 * widened(a, y), Thunk(in_exponent)
    return Thunk(in_base), Thunk(in_exponent)


builtin.scalar_rule(np.float_power, exponent=lambda a, b: b)(_power)


@builtin.scalar_rule(np.hypot, c="hypot#({0}, {1})")
def _hypot(y: Any, a: Any, b: Any) -> Any:
    a, b = widened(a, y), widened(b, y)
    return Thunk(lambda: slopes.cosine.bind(a, b)), Thunk(lambda: slopes.cosine.bind(b, a))


@builtin.scalar_rule(np.absolute, c={"f": "fabs#({0})", "i": "{0} < 0 ? -{0} : {0}"})
def _absolute(y: Any, x: Any) -> Any:
    return conjugate(np.sign(x))


@builtin.scalar_rule(np.fabs, c="fabs#({0})")
def _fabs(y: Any, x: Any) -> Any:
    return np.sign(x)


@builtin.scalar_rule(np.copysign, c="copysign#({0}, {1})", compares=Watchful.direction)
def _copysign(y: Any, a: Any, b: Any) -> Any:
    return Thunk(lambda: np.sign(a) * np.sign(y)), None


@builtin.grad(
    np.sign, pull_mask=pointwise, c={"fi": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}"}
)
def _complex_sign(z: Any) -> Any:
    y = np.sign(z)

    def pullback(g: Any) -> Any:
        # It can only move along the unit circle.
        size = np.abs(z)
        return (1j * y * (np.imag(np.conjugate(y) * g) / np.where(size == 0, 1, size)),)

    return y, pullback


@builtin.composite(np.sign)
def _sign_form(x: Any) -> Any:
    op = operation(np.sign)
    if x.dtype.kind == "c":
        return op.bind(x)
    if isinstance(x, Box) and isinstance(x._trace, Kinked) and is_tracked(x._value):
        x._trace.note_sign(x)
    return op.run_whole((x,), {})


_REMAINDER = "{0} % {1} + ({0} % {1} != 0 && ({0} ^ {1}) < 0 ? {1} : 0)"


@builtin.scalar_rule(np.remainder, c={"i": f"{{1}} == 0 || {{1}} == -1 ? 0 : {_REMAINDER}"})
def _remainder(y: Any, a: Any, b: Any) -> Any:
    return 1, Thunk(lambda: -np.floor_divide(a, b))


@builtin.scalar_rule(np.fmod)
def _fmod(y: Any, a: Any, b: Any) -> Any:
    return 1, Thunk(lambda: np.rint((y - a) / b))  # a / b may round up to the next integer


@builtin.composite(np.divmod)
def _divmod(a: Any, b: Any) -> Any:
    return np.floor_divide(a, b), np.remainder(a, b)


def _by_first_result(live: Any, x: Any) -> tuple[Any, ...]:
    return (live[0],)


@builtin.grad(np.modf, pull_mask=_by_first_result)
def _modf(x: Any) -> Any:
    return np.modf(x), lambda g: (g[0],)


@builtin.grad(np.frexp, pull_mask=_by_first_result)
def _frexp(x: Any) -> Any:
    mantissa, exponent = np.frexp(x)
    shift = -exponent  # the caller may write to `exponent`
    return (mantissa, exponent), lambda g: (np.ldexp(g[0], shift),)


@builtin.grad(np.ldexp, linear_in=(0,), pull_mask=pointwise)
def _ldexp(x: Any, n: Any) -> Any:
    return np.ldexp(x, n), lambda g: (np.ldexp(g, n), None)


@builtin.scalar_rule(np.nextafter)
def _nextafter(y: Any, a: Any, b: Any) -> Any:
    return 1, None


@builtin.grad(np.conjugate, linear=True, rearranges=True, c={"fi": "{0}"})
def _conjugate(x: Any) -> Any:
    return np.conjugate(x), lambda g: (np.conjugate(g),)


# A real function of a complex argument has the partial p for which dy = Re(p dx).
@builtin.scalar_rule(np.real, linear=True, view=True, simplify=first_argument)
def _real(y: Any, x: Any) -> Any:
    return 1


@builtin.scalar_rule(np.imag, linear=True, view=True)
def _imag(y: Any, x: Any) -> Any:
    return np.complex64(-1j)


@builtin.composite(np.real)
def _real_form(val: Any) -> Any:
    val = as_array(val)
    return bind_view(operation(np.real), val) if val.dtype.kind == "c" else val


@builtin.composite(np.imag)
def _imag_form(val: Any) -> Any:
    val = as_array(val)
    if val.dtype.kind == "c":
        return bind_view(operation(np.imag), val)
    return np.imag(np.asarray(concrete(val))[()])


# NumPy 2.5 has private ufuncs of these names, which return new arrays.
for _part in (np.real, np.imag):
    if isinstance(_private := builtin.optional("numpy._core.umath", _part.__name__), np.ufunc):
        builtin.composite(_private)(lambda x, part=_part: np.positive(part(x)))
