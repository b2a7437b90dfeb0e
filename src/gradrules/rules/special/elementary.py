"""Careful forms of elementary functions: logistic, entropies, losses and power transforms."""

import math
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.tangents import Thunk
from gradrules.rules.special import ufuncs as sp
from gradrules.rules.special.formulas import DEGREE, either, series
from gradrules.rules.special.kernels import as_maps

_EXPREL_SLOPE = [(k + 1) / math.factorial(k + 2) for k in range(19)]

builtin.constant(sp.round)
builtin.scalar_rule(sp.cbrt, in_double=True)(lambda y, x: 1 / (3 * y * y))
builtin.scalar_rule(sp.exp2, in_double=True)(lambda y, x: math.log(2) * y)
builtin.scalar_rule(sp.exp10, in_double=True)(lambda y, x: math.log(10) * y)
builtin.scalar_rule(sp.expm1, in_double=True)(lambda y, x: np.exp(x))
builtin.scalar_rule(sp.log1p, in_double=True)(lambda y, x: 1 / (1 + x))
builtin.scalar_rule(sp.cosm1, in_double=True)(lambda y, x: -np.sin(x))
builtin.scalar_rule(sp.sindg, in_double=True)(lambda y, x: DEGREE * sp.cosdg(x))
builtin.scalar_rule(sp.cosdg, in_double=True)(lambda y, x: -DEGREE * sp.sindg(x))
builtin.scalar_rule(sp.tandg, in_double=True)(lambda y, x: DEGREE * (1 + y * y))
builtin.scalar_rule(sp.cotdg, in_double=True)(lambda y, x: -DEGREE * (1 + y * y))
builtin.scalar_rule(sp.radian, in_double=True)(
    lambda y, d, m, s: (DEGREE, DEGREE / 60, DEGREE / 3600)
)
builtin.scalar_rule(sp.log_expit, in_double=True)(lambda y, x: sp.expit(-x))
builtin.scalar_rule(sp.logit, in_double=True)(lambda y, x: 1 / (x * (1 - x)))
builtin.scalar_rule(sp._log1mexp, in_double=True)(lambda y, x: np.exp(x) / np.expm1(x))
builtin.scalar_rule(sp._log1pmx, in_double=True)(lambda y, x: -x / (1 + x))
builtin.scalar_rule(sp.entr, in_double=True)(lambda y, x: -1 - np.log(x))


@builtin.scalar_rule(sp.expit, in_double=True, lower=as_maps("-{0}", "exp({0})", "1 / (1 + {0})"))
def _expit(y: Any, x: Any) -> Any:
    return y * sp.expit(-x)  # 1 - y cancels in the right tail


def _over(x: Any, y: Any) -> Any:
    """x / y, where 0 / 0 is 0: these functions are constant in `y` along x = 0."""
    return x / np.where((x == 0) & (y == 0), 1, y)


def _log_ratio(x: Any, y: Any) -> Any:
    close = np.abs(x - y) < y / 2
    gap = np.where(close, x - y, 0) / np.where(close, y, 1)
    return np.where(close, np.log1p(gap), np.log(x) - np.log(y))


@builtin.scalar_rule(sp.xlogy, in_double=True)
def _xlogy(result: Any, x: Any, y: Any) -> Any:
    return Thunk(lambda: np.log(y.astype(result.dtype))), Thunk(lambda: _over(x, y))


@builtin.scalar_rule(sp.xlog1py, in_double=True)
def _xlog1py(result: Any, x: Any, y: Any) -> Any:
    return Thunk(lambda: sp.log1p(y.astype(result.dtype))), Thunk(lambda: _over(x, 1 + y))


@builtin.scalar_rule(sp.rel_entr, in_double=True)
def _rel_entr(result: Any, x: Any, y: Any) -> Any:
    return Thunk(lambda: _log_ratio(x, y) + 1), Thunk(lambda: -_over(x, y))


@builtin.scalar_rule(sp.kl_div, in_double=True)
def _kl_div(result: Any, x: Any, y: Any) -> Any:
    def in_y() -> Any:
        close = np.abs(x - y) < y / 2
        return np.where(close, (y - x) / np.where(close, y, 1), 1 - _over(x, y))

    return Thunk(lambda: _log_ratio(x, y)), Thunk(in_y)


@builtin.scalar_rule(sp.huber, in_double=True)
def _huber(y: Any, delta: Any, r: Any) -> Any:
    inside = np.abs(r) <= delta
    return (
        Thunk(lambda: np.where(inside, 0, np.abs(r) - delta)),
        Thunk(lambda: np.where(inside, r, delta * np.sign(r))),
    )


@builtin.scalar_rule(sp.pseudo_huber, in_double=True)
def _pseudo_huber(y: Any, delta: Any, r: Any) -> Any:
    h = np.hypot(np.where((delta == 0) & (r == 0), 1, delta), r)
    return Thunk(lambda: h * (r / h * (r / (h + delta))) ** 2), Thunk(lambda: delta * (r / h))


def _exprel_slope(x: Any) -> Any:
    return either(
        np.abs(x) < 1,
        x,
        (lambda x: series(x, _EXPREL_SLOPE), 0),
        (lambda x: (np.exp(x) - sp.exprel(x)) / x, 1),
    )


@builtin.scalar_rule(sp.exprel, in_double=True)
def _exprel(y: Any, x: Any) -> Any:
    return _exprel_slope(x)


@builtin.scalar_rule(sp.powm1, in_double=True)
def _powm1(result: Any, x: Any, y: Any) -> Any:
    return (
        Thunk(lambda: y * np.where((x == 0) & (y == 0), 1, x) ** (y - 1)),
        Thunk(lambda: x**y * np.log(np.where((x == 0) & (y > 0), 1, x))),
    )


def boxcox_in_lambda(log: Any, lmbda: Any) -> Any:
    """Box-Cox is log * exprel(lmbda * log), which has no special case at lmbda = 0."""
    return log * log * _exprel_slope(lmbda * log)


@builtin.scalar_rule(sp.boxcox, in_double=True)
def _boxcox(y: Any, x: Any, lmbda: Any) -> Any:
    def in_lambda() -> Any:
        return np.where(x == 0, y * y, boxcox_in_lambda(np.log(np.where(x == 0, 1, x)), lmbda))

    return Thunk(lambda: x ** (lmbda - 1)), Thunk(in_lambda)


@builtin.scalar_rule(sp.boxcox1p, in_double=True)
def _boxcox1p(y: Any, x: Any, lmbda: Any) -> Any:
    def in_lambda() -> Any:
        return np.where(x == -1, y * y, boxcox_in_lambda(np.log1p(np.where(x == -1, 0, x)), lmbda))

    return Thunk(lambda: (1 + x) ** (lmbda - 1)), Thunk(in_lambda)


@builtin.scalar_rule(sp.inv_boxcox, sp.inv_boxcox1p, in_double=True)
def _inv_boxcox(result: Any, y: Any, lmbda: Any) -> Any:
    x = sp.inv_boxcox(y, lmbda)
    small = x < 0.5
    from_one = np.log1p(np.where(small, 0, sp.inv_boxcox1p(y, lmbda)))
    log = np.where(small, np.log(np.where(x == 0, 1, x)), from_one)
    slope = np.where(small, x ** (1 - lmbda), np.exp((1 - lmbda) * from_one))
    return slope, Thunk(lambda: -slope * boxcox_in_lambda(log, lmbda))
