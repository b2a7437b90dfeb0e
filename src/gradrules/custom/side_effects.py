"""Side effects of a rule that only a trial nearby can show. Its state is put back afterwards.

What a primitive leaves behind, such as a factorisation, depends on the arguments, but a rule that
is followed reads it as a constant. And a write to an argument may change nothing, as at zero.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from gradrules.arrays.loans import is_array, private_copy, was_overwritten
from gradrules.callstack import PACKAGE, package_of
from gradrules.core.containers import flatten, flatten_data, map_leaves
from gradrules.core.levels import Fence, concrete
from gradrules.core.operands import as_array, is_inexact, is_number
from gradrules.core.reachable import Reachable
from gradrules.core.telling import gathering, tell
from gradrules.core.values import Array, Function
from gradrules.custom.body import Body
from gradrules.custom.foreign import FAILED, attempt
from gradrules.custom.in_place import writes_in_place
from gradrules.custom.maps import from_vector, real_size
from gradrules.custom.partials import ScalarBody
from gradrules.custom.watch import Watch
from gradrules.traces.tape import Tape

T = TypeVar("T")
_STEP = 1e-3  # long enough for a solver with a tolerance to move


def hidden_parts(body: Body, leaves: Sequence[Any], primitive: Function) -> frozenset[str]:
    """Which of "value" and "tangents" owe something to the arguments that following misses."""
    rule = body.rule
    if rule.hidden_parts is None:
        rule.hidden_parts = frozenset()
        if package_of(rule.function) != PACKAGE and not rule.is_ready_made:
            with Fence(rule.function, None), gathering(), np.errstate(all="ignore"):
                rule.hidden_parts = _parts_that_disagree(
                    body, list(map(concrete, leaves)), primitive
                )
    return rule.hidden_parts


def attempt_cleanly(action: Callable[[], T], code: Sequence[object]) -> T:
    """`attempt`. If that fails, the call that is made instead finds the state as it was."""
    roots = [each for each in flatten(code)[0] if not is_number(each)]
    watch = Watch(lambda: roots, ())
    if (result := attempt(action, code=code)) is FAILED:
        watch.rewind()
    return result


def tell_if_hidden(body: Body, leaves: Sequence[Any], primitive: Function) -> None:
    if "tangents" in hidden_parts(body, leaves, primitive):
        tell(
            f"{body!r} uses something that a primitive leaves behind, which counts as a constant, "
            "so its higher derivatives lack a term",
            "Return that from the primitive, or compute it in the rule.",
        )


def unseen_writes(body: Body, leaves: list[Any], value: object, primitive: Function) -> list[int]:
    """The positions of the arrays that a call wrote to, although it left them as they were."""
    roots = body.rule.function, primitive, *[leaf for leaf in leaves if not is_number(leaf)]
    if not _may_work_in_place(body, leaves, value):
        is_neutral = any(np.all((x == 0) | (x == 1)) for x in filter(is_inexact, leaves))
        if not is_neutral or not any(map(writes_in_place, Reachable(*roots).functions)):
            return []
    watch, moved = Watch(lambda: roots, ()), _moved(body, leaves, _STEP)
    lent = list(map(private_copy, moved))
    logs = [(each, len(each)) for each in Reachable(*roots).containers if type(each) is list]
    try:
        with Fence(body.rule.function, None), gathering(), np.errstate(all="ignore"):
            if isinstance(body, ScalarBody):
                args, kwargs = body.form.arguments(lent)
                primitive(*args, **kwargs)
            else:
                body.run(*lent)
    except Exception:  # it has left its domain
        return []
    finally:
        watch.rewind()
        for log, length in logs:
            del log[length:]
    return [i for i, copy in enumerate(lent) if was_overwritten(copy, moved[i])]


def _may_work_in_place(body: Body, leaves: list[Any], value: object) -> bool:
    """Whether a call gave no floats, or one of its arrays."""
    arrays = list(filter(is_array, leaves))
    if len(list(filter(is_inexact, leaves))) == 1 and any(map(np.any, arrays)):
        return False  # then it is the identity, and not a scaling by 1 or the adding of a 0
    floats = [concrete(part) for part in flatten_data(value)[0] if is_inexact(part)]
    if floats and not body.may_return_argument:
        return False
    return not floats or any(np.array_equal(a, b) for a in arrays for b in floats)


def _moved(body: Body, leaves: list[Any], step: Any) -> list[Any]:
    """A point that keeps the arguments' signs and symmetry."""
    return [
        leaf if spec is None else (leaf + step * (leaf if np.any(leaf) else 1)).astype(spec.dtype)
        for leaf, spec in zip(leaves, body.specs, strict=True)
    ]


def _parts_that_disagree(body: Body, leaves: list[Any], primitive: Function) -> frozenset[str]:
    """`hidden_parts`: those whose followed slope differs from a central difference.

    The second difference bounds the error of that, so a kink nearby gives no false alarm.
    """
    roots = body.rule.function, *[leaf for leaf in leaves if not is_number(leaf)]
    watch = Watch(lambda: roots, ())
    if not watch.reaches_state:
        return frozenset()
    sums = functools.partial(_sums, body, leaves, primitive)
    try:
        above = sums(2 * _STEP)
        if not watch.rewind():
            return frozenset()
        at, slopes = sums(_STEP), _followed_slopes(sums)
        below = sums(0.0)  # last, for the sake of state that cannot be put back
    except Exception:  # it cannot be followed, or has left its domain
        return frozenset()
    finally:
        watch.rewind()
    eps = max(np.finfo(spec.dtype).eps for spec in body.specs if spec)
    return frozenset(
        part
        for part, a, b, c, slope in zip(
            ("value", "tangents"), below, at, above, slopes, strict=True
        )
        if abs((c - a) / 2 - _STEP * slope)
        > abs(c - 2 * b + a) + 0.01 * abs(c - a) + 100 * eps * abs(b)
    )


def _followed_slopes(sums_at: Function) -> list[float]:
    with Tape() as tape:
        step = tape.input(np.float64(_STEP))
        sums = sums_at(step)
    one = as_array(1.0)
    seeds = [[(total._node, one)] if tape.owns(total) else [] for total in sums]
    return [tape.sweep(seed, [step._node], masked=False)[0] or 0.0 for seed in seeds]


def _sums(body: Body, leaves: list[Any], primitive: Function, step: Any) -> list[Any]:
    """Of the value and of the tangents, at a point nearby."""
    moved = _moved(body, leaves, step)
    lent = list(map(private_copy, moved))
    if isinstance(body, ScalarBody):
        args, kwargs = body.form.arguments(list(map(private_copy, moved)))
        value = map_leaves(private_copy, primitive(*args, **kwargs))
        return [_weighted([]), _weighted(body.partials(value, *lent))]
    value, linear = body.run(*lent)
    seed = np.random.default_rng(0).normal(size=real_size(linear.sources))
    return [_weighted(flatten_data(value)[0]), _weighted(linear(from_vector(seed, linear.sources)))]


def _weighted(parts: Sequence[Any]) -> Array:
    rng, floats = np.random.default_rng(1), map(as_array, filter(is_inexact, parts))
    terms = [np.sum(np.real(part * rng.uniform(0.5, 1, part.shape))) for part in floats]
    total: Array = sum(terms, as_array(0.0))
    return total
