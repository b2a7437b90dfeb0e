"""What the statistics of samples need beyond their source: compiled kernels, and memos."""

from typing import Any

import numpy as np
from scipy import special

from gradrules.core import builtin
from gradrules.core.operands import as_array
from gradrules.core.stopping import stop_gradient
from gradrules.rules.scipy._followed import call_source
from gradrules.rules.scipy._formulas import differentiated_as

# It depends only on the order of the values.
builtin.constant(builtin.optional("scipy.stats._stats", "_weightedrankedtau"))


@differentiated_as(builtin.optional("scipy.stats._stats_pythran", "siegelslopes"))
def _repeated_medians(y: Any, x: Any, method: str) -> Any:
    run = x[:, None] - x
    is_pair = stop_gradient(run) != 0

    def median_over_pairs(rise: Any) -> Any:
        ratios = np.where(is_pair, rise / np.where(is_pair, run, 1), np.nan)
        return np.median(np.nanmedian(ratios, axis=1))

    slope = median_over_pairs(y[:, None] - y)
    if method == "separate":
        return slope, median_over_pairs(y * x[:, None] - y[:, None] * x)
    return slope, np.median(y - slope * x)


@differentiated_as(builtin.optional("scipy.stats._morestats", "_yeojohnson_transform"))
def _yeo_johnson(x: Any, lmbda: Any, xp: Any = None) -> Any:
    """SciPy has special cases for the powers 0 and 2, in which the power plays no part."""
    side = np.where(stop_gradient(as_array(x)) >= 0, 1, -1)
    return side * special.boxcox1p(side * x, np.where(side > 0, lmbda, 2 - lmbda))


def _forget_interval(module: str, name: str) -> None:
    """The last interval is kept, and would be returned for a tracked level of the same value."""
    method: Any = getattr(builtin.optional(module, name), "confidence_interval", None)

    @builtin.composite(method)
    def confidence_interval(result: Any, /, *args: Any, **kwargs: Any) -> Any:
        result._ci = None
        return call_source(method, result, *args, **kwargs)


_forget_interval("scipy.stats._hypotests", "TukeyHSDResult")
_forget_interval("scipy.stats._multicomp", "DunnettResult")
