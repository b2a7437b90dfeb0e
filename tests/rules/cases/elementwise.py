import numpy as np
from numpy._core import umath
from numpy.lib import scimath
from support import if_numpy

from . import case, positive, values

MASK = np.array([True, False, True])


def each(functions, *arguments, **options):
    return case(functions, lambda *x: [f(*x) for f in functions], *arguments, **options)


def clips(x, low, high):
    return (
        np.clip(x, low, high),
        np.clip(x, -0.5, None),
        *if_numpy((2, 1), lambda: [np.clip(x, max=[x[0, 1] + 0.01, 0.1, 0.2])]),
        *if_numpy((2, 1), lambda: [np.clip(x, None, None)]),
        np.clip(x, -1, 1, np.zeros_like(x)),
        umath.clip(x, 0, high),
    )


def choices(x, y):
    tests = [np.real(x) > 0.6, np.real(x) > -0.4]
    return (
        np.where(MASK, x, y),
        np.where([0, 2, 0], 1.5, x),
        np.select(tests, [x * y, 2.0], y),
        np.choose([[0], [2]], [x, y, x * y]),
        np.choose([-1, 5, 1], x, mode="wrap"),
        np.choose(3, [y, y * y], mode="clip"),
    )


def pieces(x):
    y = x[0]
    return (
        np.piecewise(x, [x < 0, x > 1], [lambda t, k: k * t - t.sum(), y, lambda t, k: t * t], y),
        np.piecewise(x, x < 0, [np.sin]),
        np.piecewise(y, [y < 0, y >= 0], [np.cos, np.exp]),
    )


def without_nan(x):
    y = x[0].real
    holes = x + np.array([0, np.nan, np.inf, -np.inf], x.dtype)
    filled = np.nan_to_num(holes, nan=y, posinf=2 * y, neginf=-1)
    np.nan_to_num(holes, copy=False, posinf=y, neginf=0)
    return filled, holes, np.nan_to_num(y)


CASES = [
    each((np.add, np.subtract, np.multiply, np.divide), values(2, 1), positive(3)),
    each((np.negative, np.positive, np.square, np.conjugate, np.real, np.imag), values(4)),
    each((np.absolute, np.sign, np.angle, np.real_if_close, np.sinc), values(6)),
    case(np.angle, lambda x, y: np.angle(x + 1j * y, deg=True), values(3), values(), complex=False),
    each((np.reciprocal, np.sqrt, np.log, np.log2, np.log10, np.log1p), positive(3)),
    each((np.exp, np.exp2, np.expm1, np.sin, np.cos, np.sinh, np.cosh, np.tanh), values(4)),
    each(
        (np.tan, np.arcsin, np.arccos, np.arctan, np.arcsinh, np.arctanh),
        values(4, low=-0.8, high=0.8),
    ),
    case(np.arccosh, None, values(3, low=1.2, high=3)),
    each((np.power, np.float_power), positive(2, 1), values(3)),
    case(np.power, lambda x: (x**2, x**-3, x**0, 2.0**x, x ** np.arange(3), x**0.3), positive(3)),
    each((np.maximum, np.minimum, np.fmax, np.fmin), values(2, 3), values(3)),
    each(
        (
            np.cbrt,
            np.fabs,
            np.deg2rad,
            np.radians,
            np.rad2deg,
            np.degrees,
            np.i0,
            np.modf,
            np.frexp,
        ),
        values(4),
        complex=False,
    ),
    each(
        (np.hypot, np.arctan2, np.logaddexp, np.logaddexp2, np.copysign, np.nextafter),
        values(2, 3),
        values(3),
        complex=False,
    ),
    each((np.remainder, np.fmod, np.divmod), values(4, low=-5, high=5), positive(), complex=False),
    case(
        (np.ldexp, np.heaviside),
        lambda x: (np.ldexp(x, [[2], [-1]]), np.heaviside(np.float32([-1, 0, 1]), x)),
        values(3),
        complex=False,
    ),
    case(
        (np.clip, umath.clip),
        clips,
        values(2, 3),
        values(3, low=-1, high=0),
        values(low=0.3, high=1),
        complex=False,
    ),
    case((np.where, np.select, np.choose), choices, values(2, 3), values()),
    case(np.piecewise, pieces, values(6), complex=False),
    case(np.nan_to_num, without_nan, values(4)),
    each((scimath.sqrt, scimath.log, scimath.log2, scimath.log10), values(4)),
    each((scimath.arcsin, scimath.arccos, scimath.arctanh), values(4, low=-2, high=2)),
    each((scimath.power, scimath.logn), values(2, low=-0.8, high=0.8), values(2)),
]
if hasattr(umath, "real"):
    _parts = umath.real, umath.imag  # these take only complex values
    CASES.append(case(_parts, lambda x: [f(x * (1 + 2j)) for f in _parts], values(3)))
