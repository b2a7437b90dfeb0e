"""What the statistics of samples need beyond their source: compiled kernels, and memos."""

from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.stopping import stop_gradient
from gradrules.rules.scipy._formulas import differentiated_as
from gradrules.rules.scipy.stats.following import call_source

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


def _forget_interval(module: str, name: str) -> None:
    """The last interval is kept, and would be returned for a tracked level of the same value."""
    method: Any = getattr(builtin.optional(module, name), "confidence_interval", None)

    @builtin.composite(method)
    def confidence_interval(result: Any, /, *args: Any, **kwargs: Any) -> Any:
        result._ci = None
        return call_source(method, result, *args, **kwargs)


_forget_interval("scipy.stats._hypotests", "TukeyHSDResult")
_forget_interval("scipy.stats._multicomp", "DunnettResult")
