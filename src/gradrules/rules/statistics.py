"""The functions of `statistics` that compute in exact fractions, which hold no derivative."""

import statistics
from collections.abc import Iterable
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.containers import map_leaves
from gradrules.core.levels import concrete
from gradrules.core.operands import as_array, first_box
from gradrules.core.values import Function


def _declare(original: Function, formula: Function) -> None:
    @builtin.composite(original, hides_boxes=True)
    def call(data: Iterable[object], *args: object, **kwargs: object) -> Any:
        given = (list(data), *args, *kwargs.values())
        result = original(*map_leaves(concrete, given))  # for its errors too
        return result if first_box(given) is None else formula(as_array(given[0]), *given[1:])


def _variance(lost: int, root: bool) -> Function:
    def formula(data: Any, centre: Any = None) -> Any:
        deviations = data - (np.mean(data) if centre is None else centre)
        variance = np.sum(deviations**2) / (len(data) - lost)
        return np.sqrt(variance) if root else variance

    return formula


_declare(statistics.mean, np.mean)
_declare(statistics.variance, _variance(1, root=False))
_declare(statistics.pvariance, _variance(0, root=False))
_declare(statistics.stdev, _variance(1, root=True))
_declare(statistics.pstdev, _variance(0, root=True))
