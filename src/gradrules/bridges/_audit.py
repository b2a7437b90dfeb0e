"""What a framework does to an imported derivative without a word: drops it, or rounds it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.bridges._common import replaced
from gradrules.bridges._repeats import agree
from gradrules.callstack import user_site
from gradrules.core.containers import flatten
from gradrules.core.operands import as_array, is_inexact
from gradrules.core.telling import tell
from gradrules.core.values import Array, Plain

Arrays = Sequence[Array]


def disagrees(
    terms: Callable[[Array], Plain], x: Array, tangent: Array, moving: Array | bool = True
) -> bool:
    """Whether differences along a random direction contradict the gradient of `sum(terms(x))`.

    A framework gives zeros where it has lost a derivative, just as it does for a constant, so only
    the values can tell the two apart.
    """
    rng, eps = np.random.default_rng(0), float(np.finfo(x.dtype).eps)
    centre, size = terms(x), np.abs(x)
    rounding = max(eps, float(np.finfo(centre.dtype).eps))
    # Steps relative to x stay inside the domain, but vanish in rounding where x is tiny.
    for scale in (np.where(size > 0, size, 1), np.maximum(size, 1)):
        step = eps ** (1 / 3) * scale * moving * rng.uniform(0.5, 1, x.shape)
        step = step * rng.choice([1, -1, 1j, -1j] if np.iscomplexobj(x) else [1, -1], x.shape)
        with np.errstate(all="ignore"):
            rows = []
            for k in (1, -1, 2, -2):
                rows.append((terms((x + k * step).astype(x.dtype)) - centre) / k)
                if not np.any(rows[0]) and not np.any(tangent * step):
                    break  # it is constant, as the tangent says
            slopes = np.array(rows, float)
            error = abs(np.vdot(tangent, step).real - slopes[:2].sum() / 2)
            doubt = 4 * np.ptp(slopes, axis=0).sum() + 16 * rounding * np.abs(centre).sum()
        magnitude = np.abs(slopes[0]).sum()
        if error > doubt + 10 * rounding**0.5 * magnitude:
            return True
        if doubt < 0.1 * magnitude:
            break
    return False


class Product(NamedTuple):
    """One call of a pullback, in the float leaves of the argument at `position`."""

    position: int
    value: Callable[[Arrays], Arrays]
    pull: Callable[[Arrays], Arrays]
    point: Arrays
    seeds: Arrays
    tangents: Arrays


class Audit:
    """Checks the first derivatives of one imported rule, on plain values."""

    def __init__(self, name: str, framework: str) -> None:
        self._name, self._framework, self._site = name, framework, user_site()
        self._is_random = True  # until it has once repeated itself
        self._rounds: dict[object, bool] = {}  # by argument and dtypes
        self._attached: set[tuple[int, int, int]] = set()  # argument, leaf, output

    def check(self, product: Product) -> None:
        position, value, pull, point, seeds, tangents = product
        if self._is_random:
            self._is_random = not agree(value(point), value(point))
        if self._is_random:
            tell(
                f"{self._name} gives another result each time, so its derivative is not that of "
                "the value",
                "Pass it random numbers as arguments, or turn off dropout with model.eval().",
                self._site,
            )
            return
        key = position, *[part.dtype for part in (*point, *seeds)]
        if key not in self._rounds and any(map(np.any, tangents)):
            self._rounds[key] = _is_rounded(pull, seeds, tangents)
        if self._rounds.get(key):
            tell(
                f"{self._framework} computes the derivative of {self._name} in a lower precision "
                "than its arguments and its value have",
                "Remove the cast, as by giving a model float64 weights, or pass float32 values.",
                self._site,
            )
        if self._is_detached(product):
            tell(
                f"{self._framework} gives a derivative of zero for a result of {self._name} that "
                "changes with its argument",
                "Compute it with no detach(), item(), stop_gradient or NumPy. If that is meant, "
                "apply gr.stop_gradient outside instead.",
                self._site,
            )

    def _is_detached(self, product: Product) -> bool:
        position, value, pull, point, seeds, tangents = product
        used = [k for k, seed in enumerate(seeds) if np.any(seed)]
        for k in used:
            leaves = list(range(len(point)))
            if len(used) > 1:  # the others' tangents would hide its zeros
                leaves = [j for j in leaves if (position, j, k) not in self._attached]
                if leaves:
                    tangents = pull([g if i == k else g * 0 for i, g in enumerate(seeds)])
            for j in leaves:

                def terms(x: Array, j: int = j, k: int = k) -> Plain:
                    return np.ravel(value(replaced(point, [j], [x]))[k] * np.conj(seeds[k])).real

                zeros = tangents[j] == 0
                if np.any(zeros) and _changes(terms, point[j], zeros):
                    return True
                if not np.all(zeros):
                    self._attached.add((position, j, k))
        return False


def _changes(terms: Callable[[Array], Plain], x: Array, moving: Array) -> bool:
    try:
        return disagrees(terms, x, np.zeros_like(x), moving)
    except Exception:  # the step left the function's domain
        return False


def _is_rounded(pull: Callable[[Arrays], Arrays], seeds: Arrays, tangents: Arrays) -> bool:
    """A pullback that rounds is deaf to a small change of its cotangent, and not to a large one."""
    eps = max(float(np.finfo(part.dtype).eps) for part in (*seeds, *tangents))

    def scaled(factor: float) -> Arrays:
        return pull([(g * factor).astype(g.dtype) for g in seeds])

    deaf = [(t != 0) & (t == near) for t, near in zip(tangents, scaled(1 + 64 * eps), strict=True)]
    if not any(map(np.any, deaf)):
        return False
    return any(
        2 * np.sum(same & np.isfinite(t) & np.isclose(far, 1.37 * t, 0.02, 0)) > np.sum(t != 0)
        for t, same, far in zip(tangents, deaf, scaled(1.37), strict=True)
    )


def floats(value: object) -> list[Array]:
    return [as_array(leaf) for leaf in flatten(value)[0] if is_inexact(leaf)]


def with_floats(value: object, parts: Arrays) -> Any:
    """The inverse of `floats`."""
    leaves, structure = flatten(value)
    positions = [i for i, leaf in enumerate(leaves) if is_inexact(leaf)]
    return structure.build(replaced(leaves, positions, parts))
