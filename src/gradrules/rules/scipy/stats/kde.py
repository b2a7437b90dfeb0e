"""The sums of kernels in `gaussian_kde`, which are compiled. The rest of the class is followed."""

from typing import Any

import numpy as np
from scipy import stats

from gradrules.core import builtin
from gradrules.core.levels import concrete
from gradrules.core.operands import as_array, first_box
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import Function
from gradrules.overdubbing.promotion import twins_inside
from gradrules.rules.scipy.stats.following import call


def _log_kernels(points: Any, data: Any, factor: Any) -> Any:
    """The log of each datum's kernel (a row) at each point (a column)."""
    points, data = np.linalg.solve(factor, points), np.linalg.solve(factor, data)
    squares = sum((points[i] - data[i][:, None]) ** 2 for i in range(len(data)))
    return -squares / 2 - np.sum(np.log(np.diagonal(factor))) - len(data) / 2 * np.log(2 * np.pi)


def _log_mixture(weights: Any, logs: Any) -> Any:
    # Weights stay outside the logarithm, so that one of zero has its slope.
    largest = np.max(stop_gradient(np.where(weights[:, None] > 0, logs, -np.inf)), axis=0)
    return largest + np.log(weights @ np.exp(np.minimum(logs - largest, 700)))


def _declare(original: Function, mixed: Function) -> None:
    name = original.__code__.co_varnames[1]

    @builtin.composite(original, hides_boxes=True)
    def evaluate(kde: Any, /, *args: Any, **kwargs: Any) -> Any:
        weights = call(getattr, kde, "weights")
        data, factor, weights = twins_inside((kde.dataset, kde.cho_cov, weights))
        given = (*args, *kwargs.values())
        if first_box((given, data, factor, weights)) is None or len(given) != 1:
            return original(kde, *args, **kwargs)
        points = np.atleast_2d(as_array(args[0] if args else kwargs[name]))
        if len(points) != kde.d:
            if points.shape != (1, kde.d):
                return original(kde, concrete(points))  # for its error
            points = points.T
        value = mixed(weights, _log_kernels(points, as_array(data), factor))
        return value.astype(
            np.common_type(concrete(twins_inside(kde.covariance)), concrete(points))
        )


_declare(stats.gaussian_kde.evaluate, lambda weights, logs: weights @ np.exp(logs))
_declare(stats.gaussian_kde.logpdf, _log_mixture)
