"""Everything that a rule promises, held against the function's plain calls."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from gradrules.arrays.overwritten import parameter_of
from gradrules.core.containers import flatten_data
from gradrules.core.operands import as_array, is_inexact, is_number
from gradrules.core.values import Array, Parts, Plain
from gradrules.custom.rule import Rule
from gradrules.errors import EscapeError, NoRuleError, describe, name_of
from gradrules.operators.api import jvp, vjp
from gradrules.operators.arguments import Leaves, floats
from gradrules.program.prepare import prepare
from gradrules.testing.compare import Comparison
from gradrules.testing.probe import Probe, Reached, precision, unvector, vector
from gradrules.testing.raw import raw_fault
from gradrules.testing.settings import Settings

Subset = tuple[int, ...]
_MAX_EXHAUSTIVE = 5  # of more leaves, only each alone, all but each, and all are tracked
_MUST_WRITE = ' The rule must write what the function writes, and mutates="{}" must declare it.'


def _subsets(leaves: Sequence[int]) -> list[Subset]:
    n = len(leaves)
    sizes = range(1, n + 1) if n <= _MAX_EXHAUSTIVE else (1, n - 1, n)
    return [subset for size in sizes for subset in itertools.combinations(leaves, size)]


def random_like(like: Parts, seed: int) -> Parts:
    return unvector(np.random.default_rng(seed).normal(size=vector(like).size), like)


def worst(a: Array | Plain, b: Array | Plain, name: str) -> str:
    a, b = np.asarray(a), np.asarray(b)
    gaps = np.nan_to_num(np.abs(a * 1.0 - b), nan=np.inf)
    gaps = np.where((a == b) | ((a != a) & (b != b)), 0, gaps)
    index = np.unravel_index(np.argmax(gaps), a.shape)
    entry = name + (f"[{', '.join(map(str, index))}]" if index else "")
    return f"The worst entry is {entry}: {a[index]:.9g} against {b[index]:.9g}."


def _ordinal(order: int) -> str:
    return {2: "second", 3: "third"}.get(order, f"{order}th")


def _pulled(function: Callable[[Parts], Parts], cotangent: Parts, parts: Parts) -> Parts:
    return list(vjp(function, parts)[1](cotangent)[0])


class RuleCheck:
    """The checks of one call. `subset` and `log` are of the latest run, for a failure's message."""

    def __init__(self, probe: Probe, settings: Settings) -> None:
        self.probe, self.settings = probe, settings
        self.reached: set[Rule] = set()
        self.log: list[Reached] = []
        self.subset: Subset = ()
        self.value = probe({})  # an error of the function's own is not the rule's
        self.outputs = floats(self.value)
        self.eps = precision([*probe.point, *self.outputs])
        self.truths: dict[int, Comparison] = {}

    def differ(self, a: Array, b: Array, share: float = 1.0, size: Array | None = None) -> bool:
        """Whether two results are further apart than a share of the tolerance."""
        size = np.abs(b) if size is None else size
        largest = np.max(size, initial=0, where=np.isfinite(size))
        atol = self.settings.for_agreement(self.eps, share) * largest + self.settings.atol
        return not np.allclose(a, b, rtol=0, atol=atol, equal_nan=True)

    def fail(self, problem: str, cause: Exception | None = None) -> NoReturn:
        rules = dict.fromkeys(describe(call.body.rule.function) for call in self.log)
        who = name_of(self.probe.f)
        who = f"the rule {' or '.join(rules)} of {who}" if rules else f"the derivative of {who}"
        tracked = ", ".join(self.probe.names[i] for i in self.subset)
        raise AssertionError(f"{who} {problem}\n  (tracking {tracked})") from cause

    @contextlib.contextmanager
    def blaming(self, where: str) -> Iterator[None]:
        try:
            yield
        except AssertionError:
            raise
        except Exception as error:
            self.fail(f"fails {where}. {type(error).__name__}: {error}", error)

    def first_order(self, leaves: Sequence[int]) -> list[Subset]:
        """Checks each subset of leaves that has a derivative, and returns those."""
        usable = [i for i in leaves if not self._is_constant(i)]
        checked = [subset for subset in _subsets(usable) if self.one_subset(subset)]
        if not checked:
            self.subset = tuple(leaves)
            with self.blaming("for every argument"):
                self.vjp(self.subset)[1](random_like(self.outputs, 0))
            self.fail("has no derivative in any argument.")
        return checked

    def vjp(self, subset: Subset, parts: Parts | None = None) -> tuple[Any, Any]:
        """The value, and the pullback between lists of float leaves."""
        self.subset, self.log = subset, []
        function = self.probe.of(subset, self.log)
        value, pullback = vjp(function, parts or [self.probe.point[i] for i in subset])
        return value, lambda g: pullback(Leaves.of(value).like(g))[0]

    def _is_constant(self, leaf: int) -> bool:
        """Whether the rule declines this leaf: it is a keyword, or a NotImplementedTangent."""
        try:
            value, pull = self.vjp((leaf,))
            pull(random_like(floats(value), 0))
        except EscapeError:
            return self.probe.is_keyword[leaf]
        except Exception as error:  # any other comes up again, and is reported then
            return isinstance(error, NoRuleError) and "does not implement" in str(error)
        return False

    def one_subset(self, subset: Subset) -> bool:
        with self.blaming("in reverse mode"):
            try:
                value, pull = self.vjp(subset)
            except NoRuleError as error:
                if "fits this call" in str(error):  # an annotation demands other tracked arguments
                    return False
                raise
            self.same_value(value)
            self.well_formed()
            self.linear(pull)
            self.against_differences(pull)
        with self.blaming("in forward mode"):
            self.forward(pull)
        return True

    def well_formed(self) -> None:
        self.reached |= {call.body.rule for call in self.log}
        for call in self.log[:20]:
            if fault := raw_fault(call, self.settings):
                self.fail(fault)

    def same_value(self, value: Any) -> None:
        found, structure = flatten_data(value)
        expected, plain_structure = flatten_data(self.value)
        problem = "returns a value that differs from the function's"
        if structure != plain_structure:
            self.fail(f"{problem}: {value!r} against {self.value!r}.")
        paths, written = self.probe.result_paths(value), self.probe.written
        finals = dict(enumerate([self.probe.paths[i] for i in written], len(paths) - len(written)))
        for i, (a, b, path) in enumerate(zip(found, expected, paths, strict=True)):
            fix = _MUST_WRITE.format(parameter_of(final)) if (final := finals.get(i)) else ""
            if not is_number(a) or not is_number(b):
                if is_number(a) or is_number(b) or a != b:
                    self.fail(f"{problem}: {path} is {a!r} against {b!r}.")
                continue
            a, b = as_array(a), as_array(b)
            if a.shape != b.shape:
                self.fail(f"{problem}: {path} has shape {a.shape} against {b.shape}.")
            if is_inexact(a) != is_inexact(b) or (
                is_inexact(a) and (a.dtype.kind != b.dtype.kind or precision([a]) > self.eps)
            ):
                self.fail(f"{problem}: {path} has dtype {a.dtype} against {b.dtype}.")
            if self.differ(a * 1.0, b * 1.0, 0.1):
                self.fail(f"{problem}. {worst(a, b, path)}{fix}")
            if is_inexact(b) and np.any(wrong := self._small_errors(i, a, b)):
                self.fail(f"{problem}. {worst(np.where(wrong, a, b), b, path)}{fix}")

    def _small_errors(self, leaf: int, a: Plain, b: Plain) -> Any:
        """Where an element is wrong for its own size, and for what it owes to the arguments."""
        rtol, step = self.settings.for_agreement(self.eps, 0.1), 2 * self.eps**0.6
        wrong = np.abs(a - b) > rtol * np.abs(b) + self.settings.atol
        if not np.any(wrong):
            return False
        point, moves = vector(self.probe.point), np.zeros(b.shape)
        for seed in range(3):  # a sum that cancels moves by as much as its terms do
            shift = step * np.random.default_rng(seed).normal(size=point.size)
            moved = self._nearby(unvector(point * (1 + shift), self.probe.point))
            if moved is None:
                return False
            moves = np.maximum(moves, np.abs(flatten_data(moved)[0][leaf] - b))
        # A value that does not move may be one that rounding has flushed away.
        noise = 100 * self.eps * np.max(np.abs(b), initial=0, where=np.isfinite(b))
        return wrong & (np.abs(a - b) > np.where(moves > 0, rtol * moves / step, noise))

    def _nearby(self, point: Parts) -> object:
        """The plain value at another point, or None if it fails or has another form there."""
        try:
            value = self.probe.at(point)({})
        except Exception:
            return None
        shapes = [[np.shape(y) for y in flatten_data(each)[0]] for each in (value, self.value)]
        return value if shapes[0] == shapes[1] else None

    def linear(self, pull: Callable[[Parts], Parts]) -> None:
        a, b = random_like(self.outputs, 0), random_like(self.outputs, 1)
        factor = -(2.0 ** (30 if self.eps < 1e-10 else 12 if self.eps < 1e-5 else 2))
        first, again, other = pull(a), pull(a), pull(b)
        summed = pull([x + y for x, y in zip(a, b, strict=True)])
        scaled = pull([factor * x for x in a])
        for k, leaf in enumerate(self.subset):
            name, t = self.probe.names[leaf], first[k]
            if self.differ(again[k], t):
                self.fail(
                    f"gives another tangent for {name} when its pullback is called twice, so it "
                    f"changes what it keeps. {worst(again[k], t, name)}"
                )
            size = np.abs(t) + np.abs(other[k])
            pairs = (summed[k], t + other[k]), (scaled[k] / factor, t)
            for found, expected in pairs if np.isfinite(size).all() else ():
                # Rounding is all there is to a tangent that cancels to zero.
                if self.differ(found, expected, 10, size) and not self.is_noise(leaf, size):
                    self.fail(
                        f"has a pullback that is not linear in its cotangent, for {name}. "
                        + worst(found, expected, name)
                    )

    def is_noise(self, leaf: int, tangent: Array) -> bool:
        return self.truth(leaf).is_noise(tangent)

    def truth(self, leaf: int) -> Comparison:
        probe = self.probe
        if leaf not in self.truths:
            name = probe.names[leaf]
            self.truths[leaf] = Comparison(
                lambda x: probe({leaf: x}), probe.point[leaf], name, self.settings
            )
        return self.truths[leaf]

    def against_differences(self, pull: Callable[[Parts], Parts], where: str = "") -> None:
        for k, leaf in enumerate(self.subset):
            truth = self.truth(leaf)
            if truth.unknown and not where:
                self.fail(
                    f"cannot be checked in {truth.name}: the function is not finite on both sides "
                    "of this point. Check it at another."
                )
            if fault := truth.fault(lambda g, k=k: pull(g)[k]):  # type: ignore[misc]
                self.fail(f"has a wrong derivative in {truth.name}{where}. {fault}")

    def forward(self, pull: Callable[[Parts], Parts]) -> None:
        """The pushforward must be the transpose of the pullback, which is right by now."""
        point, w = [self.probe.point[i] for i in self.subset], random_like(self.outputs, 2)
        for k, (leaf, pulled) in enumerate(zip(self.subset, pull(w), strict=True)):
            v = [t if j == k else t * 0 for j, t in enumerate(random_like(point, 3))]
            self.log = []
            try:
                value, tangent = jvp(self.probe.of(self.subset, self.log), (point,), (v,))
            except NoRuleError as error:
                if "cannot be traced" in str(error):  # too large for basis vectors
                    return
                raise
            self.same_value(value)
            self.well_formed()
            ours, theirs = vector(floats(tangent)) * vector(w), vector([pulled]) * vector([v[k]])
            size = np.abs(ours).sum() + np.abs(theirs).sum()
            allowed = self.settings.for_agreement(self.eps) * size
            allowed += (
                self.settings.atol * np.abs(vector(w)).max(initial=0) * np.abs(vector(v)).sum()
            )
            agree = abs(ours.sum() - theirs.sum()) <= allowed
            if not agree and np.isfinite(theirs).all():
                if not self.is_noise(leaf, np.abs(pulled) + size):
                    self.fail(
                        f"has a wrong derivative in {self.probe.names[leaf]} in forward mode: it "
                        f"gives {ours.sum() / theirs.sum():.6g} times what reverse mode gives, "
                        "along a random direction."
                    )

    def higher_orders(self, subset: Subset) -> None:
        """Each order is the derivative of the one below, under a fixed cotangent."""
        w, point = random_like(self.outputs, 4), [self.probe.point[i] for i in subset]
        below: Callable[[Parts], Parts] = lambda parts: self.vjp(subset, parts)[1](w)  # noqa: E731
        truths = {leaf: self.truth(leaf) for leaf in subset}
        for order in range(2, (self.settings.order or 2) + 1):
            for k, leaf in enumerate(subset):
                with self.blaming(f"at {_ordinal(order)} order"):
                    try:
                        truths[leaf] = self._next_order(below, point, k, truths[leaf], order)
                    except NoRuleError:  # it has only a first derivative, and says so
                        if self.settings.order is not None:
                            raise
            below = functools.partial(_pulled, below, random_like(point, order))

    def _next_order(
        self, below: Callable[[Parts], Parts], point: Parts, k: int, known: Comparison, order: int
    ) -> Comparison:
        """`known` is the truth that `below` was held against, in the leaf `k`."""

        def gradient(x: Array) -> Parts:
            return below([*point[:k], x, *point[k + 1 :]])

        first, pullback = vjp(gradient, point[k])
        pullback(first)
        truth = Comparison(gradient, point[k], known.name, self.settings)
        fault = truth.fault(lambda g: pullback(g)[0])
        # Differences of a gradient that is only rounding mean nothing.
        if fault and "kink" not in fault and not known.is_noise(np.abs(first[k])):
            self.fail(
                f"has a wrong {_ordinal(order)} derivative in {truth.name}. {fault} Higher orders "
                "follow what the pullback uses: look for stop_gradient or a cache there."
            )
        return truth

    def replay(self, subset: Subset) -> None:
        """At a new point, the rule must still be right, and a prepared one must agree with it."""
        w, point = random_like(self.outputs, 5), self.probe.point
        # One factor keeps signs, order and symmetry, and so most domains.
        moved = [x * (1 - 2.0**-6) if i in subset else x for i, x in enumerate(point)]
        moved = unvector(vector(moved), point)
        try:
            there = RuleCheck(self.probe.at(moved), self.settings)
        except Exception:  # outside the function's domain
            return
        shapes = [y.shape for y in there.outputs]
        if shapes != [y.shape for y in w] or not np.isfinite(vector(there.outputs)).all():
            return
        with there.blaming("at a new point"):
            there.against_differences(there.vjp(subset)[1], " at a new point nearby")

        def gradient(parts: Parts) -> Any:
            return self.vjp(subset, parts)[1](w)

        with self.blaming("in replay"):
            prepared = prepare(gradient, engine="numpy")
            prepared([point[i] for i in subset])
            new = [moved[i] for i in subset]
            for leaf, a, b in zip(subset, prepared(new), gradient(new), strict=True):
                if self.differ(a, b) and not self.is_noise(leaf, np.abs(a - b)):
                    name = self.probe.names[leaf]
                    self.fail(
                        f"gives another tangent for {name} in replay by gr.prepare. "
                        f"{worst(a, b, name)} If it has state, declare it with opaque=True."
                    )
