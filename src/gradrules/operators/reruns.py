"""Running a function again, and telling if it then does something else."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from gradrules.callstack import PACKAGE, Site, package_of
from gradrules.core.containers import flatten_data
from gradrules.core.layout import laid_out_as
from gradrules.core.levels import Box, Trace, top_trace, unrecorded
from gradrules.core.operands import dtype_of, is_number, unbox_objects
from gradrules.core.snapshots import own_copy
from gradrules.core.telling import gathering, give, tell
from gradrules.core.transformed import HoldsUsersValues
from gradrules.core.values import Plain
from gradrules.errors import GradRulesError, Notice, describe, name_of
from gradrules.operators.arguments import Leaves, own_copies
from gradrules.operators.partial import Partial
from gradrules.traces.fingerprints import Fingerprint, known

_FIX = (
    "Draw random numbers outside it, give it a list in place of an iterator, and do not let it "
    "change an argument or a variable that it reads."
)


class Run(NamedTuple):
    """What one call returned, and how. It pickles."""

    values: list[Plain | None]
    origin: int | None = None  # of the whole result; None if the call was not on a trace

    def repeats(self, first: Run) -> bool:
        if None not in (self.origin, first.origin) and self.origin != first.origin:
            return False
        return len(self.values) == len(first.values) and all(map(_agree, self.values, first.values))


def _agree(a: Plain | None, b: Plain | None) -> bool:
    """Within what a solver may lose when it starts from its last answer."""
    if a is None or b is None or np.array_equal(a, b):
        return True
    tolerance = 1e-4 if dtype_of(b).char in "efF" else 1e-7
    scale = np.max(np.abs(b * 1.0), initial=0, where=np.isfinite(b))
    return np.shape(a) == np.shape(b) and np.allclose(a, b, 0, tolerance * scale, equal_nan=True)


def _numbers(leaves: Iterable[object]) -> list[Plain | None]:
    """None for a leaf that cannot be compared, such as another framework's."""
    plain = (known(leaf) for leaf in leaves)
    return [own_copy(leaf) if is_number(leaf) else None for leaf in plain]


def roughly_agree(first: Iterable[object], second: Iterable[object]) -> bool:
    """Whether two modes found the same tangents where both are finite, as a solver's rules may."""
    for a, b in zip(_numbers(first), _numbers(second), strict=True):
        if a is not None and b is not None:
            a, b = (np.where(np.isfinite(a) & np.isfinite(b), tangent, 0) for tangent in (a, b))
            rounding = float(np.finfo(a.dtype).eps) ** 0.5
            if not np.allclose(a, b, 0, 0.02 * np.max(np.abs(a), initial=0) + rounding):
                return False
    return True


def tell_of_rerun(f: object, why: str, site: Site | None = None) -> None:
    """`why` goes on from "had to be run again"."""
    tell(f"{_did_something_else(f, why)}, so the result mixes different runs", _FIX, site)


def _did_something_else(f: Any, why: str) -> str:
    while isinstance(f, HoldsUsersValues) and hasattr(f, "f"):
        f = f.f
    is_ours = package_of(f) == PACKAGE and not hasattr(f, "__wrapped__")
    who = "the function" if is_ours else describe(inspect.unwrap(f))
    return f"{who} had to be run again {why}, and did something else"


class Repeated(HoldsUsersValues):
    """`f`, with each call at the point `x` compared with the first."""

    def __init__(self, f: Callable[[Any], Any], x: object) -> None:
        self.f, self.__name__ = f, name_of(f)
        self.first: Run | None = None
        self.has_differed = False
        self.fingerprint: Callable[[Trace], Fingerprint] = Fingerprint
        self._point = _numbers(flatten_data(x)[0])
        outer = top_trace(flatten_data(x)[0])
        self._level = 0 if outer is None else outer.level

    def __call__(self, x: object) -> object:
        leaves = flatten_data(x)[0]
        if not all(map(_is_same_point, leaves, self._point)):
            return self.f(x)
        try:
            result, run = self._run(x, leaves)
        except Exception as error:
            self.has_differed |= self.first is not None and not isinstance(error, GradRulesError)
            raise
        self.compare(run)
        return result

    def _run(self, x: object, leaves: list[Any]) -> tuple[object, Run]:
        trace = top_trace(leaves)
        if trace is None or trace.level <= self._level:
            result = self.f(x)
            return result, Run(_numbers(flatten_data(result)[0]))
        with self.fingerprint(trace) as fingerprint:
            fingerprint.made(leaves, 1)
            result = self.f(x)
            outputs = [unbox_objects(leaf) for leaf in flatten_data(result)[0]]
            origin = fingerprint.of([leaf if trace.owns(leaf) else None for leaf in outputs])
        return result, Run(_numbers(outputs), origin)

    def compare(self, run: Run) -> None:
        self.has_differed |= self.first is not None and not run.repeats(self.first)
        if self.first is None or self.first.origin is None:
            self.first = run


def _is_same_point(leaf: object, first: Plain | None) -> bool:
    """Differences call a function nearby, where it may well take another path."""
    plain = known(leaf)
    if first is None or (plain is None and isinstance(leaf, Box)):
        return True
    if not is_number(plain) or np.shape(plain) != np.shape(first):
        return False
    differs = (plain != first) & (first == first)
    return not np.count_nonzero(differs) and np.iscomplexobj(plain) == np.iscomplexobj(first)


@contextmanager
def telling_once() -> Iterator[None]:
    """Give each warning of several runs once, whichever of them finds it."""
    with gathering() as found:
        yield
    distinct: dict[tuple[str, str], Notice] = {(n.message, n.site.path): n for n in found}
    for notice in distinct.values():
        give(notice)


@contextmanager
def repeated(f: Callable[[Any], Any], x: object, why: str) -> Iterator[Repeated]:
    """Around code that may call `f` at `x` more than once. `why` is as for `tell_of_rerun`."""
    if type(f) is Repeated:  # one that is further out sees these calls too
        yield f
        return
    again = Repeated(f, x)
    try:
        with telling_once():
            yield again
    except Exception as error:
        if again.has_differed:
            error.add_note(f"gradrules: {_did_something_else(f, why)}. {_FIX}")
        raise
    if again.has_differed:
        tell_of_rerun(f, why)


@contextmanager
def repeated_nearby(f: Partial) -> Iterator[Repeated]:
    """The same for differences, which see only values.

    Those may agree at `x` itself, as products with 0 do. So `f` is also called at one point
    nearby, before the work and after it.
    """
    inputs = Leaves.of(f.x)
    with repeated(f, f.x, "for finite differences") as again:
        if any(known(value) is None for value in inputs.values):
            yield again
            return
        nearby = inputs.replaced([_moved(known(value)) for value in inputs.values])
        witness = Repeated(copy.copy(f), nearby)  # a copy, which has an aux of its own

        def visit() -> None:
            outside_the_domain = suppress(ValueError, ArithmeticError)
            with unrecorded(), gathering(), np.errstate(all="ignore"), outside_the_domain:
                witness(own_copies(nearby))

        visit()
        yield again
        visit()
        again.has_differed |= witness.has_differed


def _moved(x: Plain) -> Plain:
    uneven = 2 + np.cos(np.arange(x.size) ** 1.5).reshape(x.shape)
    moved = (x + 2e-4 * uneven * np.where(x == 0, 1, x)).astype(x.dtype)
    return laid_out_as(x, moved)  # type: ignore[no-any-return]
