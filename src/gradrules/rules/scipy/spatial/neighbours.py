"""The distances that a k-d tree finds. SciPy chooses the neighbours."""

import functools
from typing import Any

import numpy as np
from scipy.spatial import KDTree, cKDTree

from gradrules.arrays.views import getitem
from gradrules.core import builtin
from gradrules.core.containers import map_leaves
from gradrules.core.levels import Box, decide
from gradrules.core.operands import as_array, first_box
from gradrules.core.operation import operation
from gradrules.core.stopping import stop_gradient
from gradrules.overdubbing.compiled import tied
from gradrules.overdubbing.contents import opaque
from gradrules.rules.scipy.spatial.distance import minkowski

_ONLY_QUERY = (
    "of what a k-d tree of tracked points gives, only the distances of `query` have a derivative "
    "rule. Compute the others from the points and the indices."
)
_points: dict[int, tuple[object, Any]] = {}  # by id, each tree of tracked points with those


@operation
def nearest(query: Any, tree: Any, x: Any, *args: Any) -> Any:
    return query(tree, np.array(x), *args)


builtin.constant(nearest)


def _declare(kind: Any) -> None:
    @builtin.composite(kind)
    def build(data: Any, *args: Any, **options: Any) -> Any:
        points = as_array(data).copy()
        args, options = map_leaves(decide, (args, options))
        tree = kind(np.array(decide(points)), *args, **options)
        if isinstance(points, Box):
            _points[id(tree)] = tree, points
            points._trace.at_end.append(functools.partial(_points.pop, id(tree)))
        return tied(tree, [points], _ONLY_QUERY)

    @builtin.composite(kind.query, hides_boxes=True)
    def query(
        self: Any,
        x: Any,
        k: Any = 1,
        eps: Any = 0,
        p: Any = 2,
        distance_upper_bound: Any = np.inf,
        workers: int = 1,
    ) -> Any:
        options = k, eps, p, distance_upper_bound, workers
        if id(self) not in opaque and first_box((x, options)) is None:
            return kind.query(self, x, *options)
        x = as_array(x)
        known, index = nearest.run_whole(stop_gradient((kind.query, self, x, *options)), {})
        points = _points.get(id(self), (self, self.data))[1]
        is_found = index < self.n
        neighbours = getitem(points, np.where(is_found, index, 0)[()])
        gaps = (x if neighbours.ndim == x.ndim else x[..., None, :]) - neighbours
        if self.boxsize is not None:
            periods = np.where(self.boxsize > 0, self.boxsize, np.inf)
            gaps = gaps - self.boxsize * np.rint(stop_gradient(gaps) / periods)
        distances = np.where(is_found, minkowski(gaps, 0, p), known)[()]
        if id(self) in opaque and type(self) not in (KDTree, cKDTree):  # its points are unknown
            distances = tied(known, opaque[id(self)][1], _ONLY_QUERY)
        return distances, index


_declare(KDTree)
_declare(cKDTree)
