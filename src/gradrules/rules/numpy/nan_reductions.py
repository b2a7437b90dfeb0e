"""Reductions that skip NaN. The medians and quantiles among them are in quantiles.py."""

from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.operands import as_array
from gradrules.rules.numpy.common import UNSET, given
from gradrules.rules.numpy.moments import deviation, moment, not_nan
from gradrules.rules.numpy.reductions import farthest, masked

builtin.constant(np.nanargmax, np.nanargmin)
moment(np.nanvar, lambda var: var, skip_nan=True)
moment(np.nanstd, deviation, skip_nan=True)


def _filled(a: Any, fill: Any) -> Any:
    return masked(a, a == a, fill) if a.dtype.kind in "fc" else a


def _with_identity(function: Any, plain: Any, identity: int) -> None:
    @builtin.composite(function)
    def form(a: Any, *args: Any, **kwargs: Any) -> Any:
        return plain(_filled(as_array(a), identity), *args, **kwargs)


def _extreme(function: Any, plain: Any, sign: int) -> None:
    @builtin.composite(function)
    def form(
        a: Any,
        axis: Any = None,
        out: None = None,
        keepdims: Any = False,
        initial: Any = UNSET,
        where: Any = True,
    ) -> Any:
        a = as_array(a)
        y = plain(_filled(a, farthest(a.dtype, -sign)), axis, None, keepdims, initial, where)
        if given(initial) or a.dtype.kind not in "fc":
            return y
        y = masked(y, np.any(a == a, axis, keepdims=keepdims), np.nan)
        return y if y.shape else y[()]


_with_identity(np.nansum, np.sum, 0)
_with_identity(np.nanprod, np.prod, 1)
_with_identity(np.nancumsum, np.cumsum, 0)
_with_identity(np.nancumprod, np.cumprod, 1)
_extreme(np.nanmax, np.max, 1)
_extreme(np.nanmin, np.min, -1)


@builtin.composite(np.nanmean)
def _nanmean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Any:
    a = as_array(a)
    return np.mean(a, axis, dtype, keepdims=keepdims, where=not_nan(a, where))
