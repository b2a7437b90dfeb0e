"""The prominences and widths of peaks. Where the peaks and their bases are is constant."""

from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.rules.scipy._formulas import on_copies, rows_at, with_formula


def _compiled(name: str) -> Any:
    return builtin.optional("scipy.signal._peak_finding_utils", name)


@builtin.composite(_compiled("_local_maxima_1d"))
def _maxima(x: Any) -> Any:
    return on_copies(_compiled("_local_maxima_1d"), x)


@builtin.composite(_compiled("_select_by_peak_distance"))
def _far_apart(peaks: Any, heights: Any, distance: Any) -> Any:
    return on_copies(_compiled("_select_by_peak_distance"), peaks, heights, distance)


@builtin.composite(_compiled("_peak_prominences"))
def _prominences(x: Any, peaks: Any, wlen: Any) -> Any:
    value, left, right = on_copies(_compiled("_peak_prominences"), x, peaks, wlen)
    formula = rows_at(x, peaks) - np.maximum(rows_at(x, left), rows_at(x, right))
    return with_formula(value, formula), left, right


def _crossing(x: Any, height: Any, outer: Any, step: int) -> Any:
    """Where the line from the sample `outer` to the next one towards the peak has this height."""
    outer = outer.astype(np.intp)
    low, high = rows_at(x, outer), rows_at(x, np.clip(outer + step, 0, len(x) - 1))
    # The search stops at a base that is above the height. One that is level with it is a crossing.
    rounding = 4 * np.finfo(float).eps * (np.abs(low) + np.abs(high))
    crosses = (low <= height + rounding) & (high > low)
    return outer + step * np.where(crosses, (height - low) / np.where(crosses, high - low, 1), 0)


@builtin.composite(_compiled("_peak_widths"))
def _widths(x: Any, peaks: Any, share: Any, prominences: Any, *bases: Any) -> Any:
    values = on_copies(_compiled("_peak_widths"), x, peaks, share, prominences, *bases)
    height = rows_at(x, peaks) - prominences * share
    left = _crossing(x, height, np.floor(values[2]), 1)
    right = _crossing(x, height, np.ceil(values[3]), -1)
    return tuple(map(with_formula, values, (right - left, height, left, right)))
