"""A rule must give the same results however its arrays lie in memory.

Each array has memory of its full size after its first element, so that code which ignores strides
reads wrong numbers, and does not crash.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradrules.core.values import Array, Parts
from gradrules.operators.api import jvp
from gradrules.operators.arguments import floats
from gradrules.testing.probe import quietly
from gradrules.testing.rules import RuleCheck, Subset, random_like, worst

Arrange = Callable[[Array], Array]  # it takes tracked arrays too
_FIX = (
    "Code that assumes C order needs np.ascontiguousarray(x), and C-ordered results such as "
    "np.empty(x.shape) makes and np.empty_like(x) does not."
)


class Arrangement(NamedTuple):
    words: str
    least_axes: int
    arrange: Arrange
    keeps_values: bool = True

    def fits(self, x: object) -> bool:
        return type(x) is np.ndarray and x.ndim >= self.least_axes and x.size > 1

    def reference(self, x: Array) -> Array:
        """The same values, in a layout that is known to be handled."""
        return x if self.keeps_values else self.arrange(x).copy("C")


_LAYOUTS = (
    Arrangement("in Fortran order", 2, lambda x: x.copy("F")),
    Arrangement("in C order", 2, lambda x: x.copy("C")),
    Arrangement(
        "transposed in two axes", 3, lambda x: np.swapaxes(np.swapaxes(x, 0, 1).copy("C"), 0, 1)
    ),
    Arrangement("strided", 1, lambda x: np.repeat(x, 2, axis=-1)[..., ::2]),
    Arrangement(
        "reversed in memory", 1, lambda x: np.concatenate([x[::-1], x])[: x.shape[0]][::-1]
    ),
    Arrangement("broadcast, with stride 0", 1, lambda x: np.broadcast_to(x[:1], x.shape), False),
)


def check_layouts(check: RuleCheck, subset: Subset) -> None:
    if not check.reached:  # no rule of the user's; NumPy itself has results that follow the layout
        return
    probe = check.probe
    for layout in _LAYOUTS:
        places = [i for i, leaf in enumerate(probe.leaves) if layout.fits(leaf)]
        if not layout.keeps_values:  # other indices may crash it, and no one writes to a broadcast
            places = [i for i in places if i in probe.places and i not in probe.written]
        for chosen in [*[[i] for i in places], *[places] * (len(places) > 1)]:
            _check_arguments(check, subset, layout, chosen)
        _check_cotangents(check, subset, layout)


def _check_arguments(
    check: RuleCheck, subset: Subset, layout: Arrangement, places: list[int]
) -> None:
    names = " and ".join(check.probe.paths[i] for i in places)
    where = f"when {names} {'is' if len(places) == 1 else 'are'} {layout.words}"
    usual, arranged = (
        check.probe.arranged(dict.fromkeys(places, arrange))
        for arrange in (layout.reference, layout.arrange)
    )
    pushes = any(rule.kind == "forward" for rule in check.reached)
    with quietly():  # a broadcast array may be a singular matrix or a tie
        try:
            expected = _results(RuleCheck(usual, check.settings), subset, pushes)
            other = RuleCheck(arranged, check.settings)
        except Exception:  # the function itself refuses these values, or this layout
            return
        with other.blaming(where):
            found = _results(other, subset, pushes)
    _compare(other, found, expected, where)


def _results(check: RuleCheck, subset: Subset, pushes: bool) -> dict[str, Array]:
    probe, point = check.probe, [check.probe.point[i] for i in subset]
    value, pull = check.vjp(subset)
    results = dict(zip(probe.float_paths(value), floats(value), strict=True))
    results |= _tangents(check, subset, pull(random_like(check.outputs, 6)))
    if pushes:
        pushed = jvp(probe.of(subset, check.log), (point,), (random_like(point, 7),))[1]
        names = [f"the tangent of {path}" for path in probe.float_paths(value)]
        results |= zip(names, floats(pushed), strict=True)
    return results


def _tangents(check: RuleCheck, subset: Subset, parts: Parts) -> dict[str, Array]:
    return {f"the tangent of {check.probe.names[i]}": t for i, t in zip(subset, parts, strict=True)}


def _check_cotangents(check: RuleCheck, subset: Subset, layout: Arrangement) -> None:
    cotangent = random_like(check.outputs, 8)
    if not any(map(layout.fits, cotangent)):
        return

    def pulled(arrange: Arrange, parts: Sequence[Array]) -> dict[str, Array]:
        given = [arrange(g) if layout.fits(g) else g for g in parts]
        return _tangents(check, subset, check.vjp(subset)[1](given))

    where = f"when its cotangent is {layout.words}"
    with check.blaming(where):
        results = [pulled(arrange, cotangent) for arrange in (layout.arrange, layout.reference)]
    _compare(check, results[0], results[1], where)


def _compare(
    check: RuleCheck, found: dict[str, Array], expected: dict[str, Array], where: str
) -> None:
    leaves = {f"the tangent of {name}": i for i, name in enumerate(check.probe.names)}
    for (name, a), b in zip(found.items(), expected.values(), strict=False):
        if np.shape(a) != np.shape(b):
            check.fail(f"gives {name} another shape {where}. {_FIX}")
        if check.differ(a, b) and not (
            name in leaves and check.is_noise(leaves[name], np.abs(a - b))
        ):
            check.fail(f"gives other results {where}. {worst(a, b, name)} {_FIX}")
