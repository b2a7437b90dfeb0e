"""Integrals of Bessel functions, and the functions of Kelvin, Struve, Wright, Weber and Mathieu."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.tangents import Thunk
from gradrules.core.values import Function
from gradrules.rules.special import orders
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.formulas import DEGREE, each_output, either, no_closed_form, series
from gradrules.rules.special.gamma import reciprocal_gamma
from gradrules.rules.special.jets import evaluated, piecewise, plain, rule_from, slopes, undefined
from gradrules.rules.special.summation import COUNTS, from_peak, recurrence_length, summed

_I0_REST = [1 / (4**k * math.factorial(k) ** 2) for k in range(1, 11)]  # (I0 - 1) / x**2, in x**2
_L0_OVER_X = [2 / math.pi / math.prod(range(1, 2 * k + 2, 2)) ** 2 for k in range(10)]


def _rest_over_x(bessel: Function, sign: int, x: Any) -> Any:
    """(1 - J0) / x, with the sign -1, or (I0 - 1) / x."""
    near = (lambda x: x * series(sign * x * x, _I0_REST), 0)
    return either(np.abs(x) < 1, x, near, (lambda x: sign * (bessel(x) - 1) / x, 1))


each_output(sp.itj0y0)(lambda x: (Thunk(lambda: sp.j0(x)), Thunk(lambda: sp.y0(x))))
each_output(sp.iti0k0)(lambda x: (Thunk(lambda: sp.i0(x)), Thunk(lambda: sp.k0(x))))
each_output(sp.it2j0y0)(lambda x: (_rest_over_x(sp.j0, -1, x), Thunk(lambda: -sp.y0(x) / x)))
each_output(sp.it2i0k0)(lambda x: (_rest_over_x(sp.i0, 1, x), Thunk(lambda: -sp.k0(x) / x)))
# itairy has no rule, because its values are too far from the integrals that it stands for.
builtin.scalar_rule(sp.itstruve0, in_double=True)(lambda y, x: sp.struve(0, x))
builtin.scalar_rule(sp.itmodstruve0, in_double=True)(lambda y, x: sp.modstruve(0, x))


@builtin.scalar_rule(sp.it2struve0, in_double=True)
def _it2struve0(y: Any, x: Any) -> Any:
    near = (lambda x: series(-x * x, _L0_OVER_X), 0)
    return -either(np.abs(x) < 1, x, near, (lambda x: sp.struve(0, x) / x, 1))


def _besselpoly(a: Any, lmbda: Any, v: Any) -> Any:
    def terms() -> Iterator[Any]:
        power = a**v
        for k in COUNTS:
            yield power * reciprocal_gamma(v + k) / (lmbda + v + (2 * k - 1))
            power = power * (-a * a / k)

    return summed(terms(), 2 + recurrence_length(-v))


builtin.scalar_rule(sp.besselpoly, in_double=True)(rule_from(_besselpoly))


def _struve_partials(ufunc: Function, formula: Function, y: Any, v: Any, x: Any) -> Any:
    def near(x: Any) -> Any:
        return evaluated(formula, v, x, by=(1,))

    def far(x: Any) -> Any:
        return ufunc(v - 1, x) - v / x * ufunc(v, x)

    return slopes(formula, v, x)[0], Thunk(lambda: either(np.abs(x) < 1, x, (near, 0.5), (far, 1)))


builtin.scalar_rule(sp.struve, in_double=True)(
    functools.partial(_struve_partials, sp.struve, orders.struve)
)
builtin.scalar_rule(sp.modstruve, in_double=True)(
    functools.partial(_struve_partials, sp.modstruve, orders.modstruve)
)


def _be_curvature(x: Any) -> Any:
    """That of ber + i bei, which is I0 on a diagonal. Kelvin's equation would divide by x."""
    z = x * np.sqrt(1j)
    return 0.5j * (sp.iv(0, z) + sp.iv(2, z))


def _ke_curvature(x: Any) -> Any:
    _, ke, _, ke_slope = sp.kelvin(x)
    return 1j * ke - ke_slope / x


builtin.scalar_rule(sp.ber, in_double=True)(lambda y, x: sp.berp(x))
builtin.scalar_rule(sp.bei, in_double=True)(lambda y, x: sp.beip(x))
builtin.scalar_rule(sp.ker, in_double=True)(lambda y, x: sp.kerp(x))
builtin.scalar_rule(sp.kei, in_double=True)(lambda y, x: sp.keip(x))
builtin.scalar_rule(sp.berp, in_double=True)(lambda y, x: np.real(_be_curvature(x)))
builtin.scalar_rule(sp.beip, in_double=True)(lambda y, x: np.imag(_be_curvature(x)))
builtin.scalar_rule(sp.kerp, in_double=True)(lambda y, x: np.real(_ke_curvature(x)))
builtin.scalar_rule(sp.keip, in_double=True)(lambda y, x: np.imag(_ke_curvature(x)))


@each_output(sp.kelvin)
def _kelvin(x: Any) -> Any:
    return *sp.kelvin(x)[2:], Thunk(lambda: _be_curvature(x)), Thunk(lambda: _ke_curvature(x))


def _wright(a: Any, b: Any, x: Any, *, is_log: bool) -> Any:
    """The series of x**k / (k! gamma(a k + b)), in units of its largest term."""

    def log_size(k: Any, a: Any, b: Any, unit: Any) -> Any:
        return k * np.log(unit) - sp.gammaln(k + 1) - sp.gammaln(a * k + b + 1)

    def term(k: Any, a: Any, b: Any, x: Any, shift: Any) -> Any:
        unit = np.maximum(plain(x), 1)
        return (x / unit) ** k * (a * k + b) * np.exp(log_size(k, a, b, unit) - shift)

    def valid(a: Any, b: Any, x: Any) -> Any:
        a0, b0, unit = plain(a), plain(b), np.maximum(plain(x), 1)
        low, high = 0 * unit, np.log(unit)  # of the peak, where k (a k + b)**a = x
        for _ in range(30):
            middle = (low + high) / 2
            is_past = middle + a0 * np.log(a0 * np.exp(middle) + b0 + 1) > np.log(unit)
            low, high = np.where(is_past, low, middle), np.where(is_past, middle, high)
        peak = np.floor(np.exp(low) - 0.5)
        shift = log_size(peak, a0, b0, unit)
        total = from_peak(term, peak, a, b, x, shift)
        return np.log(total) if is_log else total * np.exp(shift)

    return piecewise((a >= 0) & (b >= 0) & (x >= 0), valid, undefined, a, b, x)


for _ufunc, _is_log in (sp.wright_bessel, False), (sp.log_wright_bessel, True):
    builtin.scalar_rule(_ufunc, in_double=True)(
        rule_from(functools.partial(_wright, is_log=_is_log))
    )


def _with_slope(ufunc: np.ufunc, potential: Function, unit: float = 1) -> None:
    """Declare a ufunc that gives w and w', with w'' = potential w. Its variable has a `unit`."""

    @each_output(ufunc)
    def partials(*args: Any) -> Any:
        w, slope = ufunc(*args)
        fixed = [no_closed_form("an order or parameter")] * (len(args) - 1)
        return (*fixed, unit * slope), (*fixed, Thunk(lambda: unit * potential(*args) * w))


_with_slope(sp.pbdv, lambda v, x: x * x / 4 - v - 0.5)
_with_slope(sp.pbvv, lambda v, x: x * x / 4 - v - 0.5)
_with_slope(sp.pbwa, lambda a, x: a - x * x / 4)
_with_slope(sp.mathieu_cem, lambda m, q, x: 2 * q * sp.cosdg(2 * x) - sp.mathieu_a(m, q), DEGREE)
_with_slope(sp.mathieu_sem, lambda m, q, x: 2 * q * sp.cosdg(2 * x) - sp.mathieu_b(m, q), DEGREE)
