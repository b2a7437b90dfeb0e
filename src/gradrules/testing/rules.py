"""`check_rule`: everything that a rule promises, held against the function's plain calls."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from gradrules.core.containers import flatten
from gradrules.core.operands import as_array, is_inexact, is_number
from gradrules.core.values import Array, Plain
from gradrules.errors import ArgumentError, EscapeError, NoRuleError, describe, name_of
from gradrules.operators.api import jvp, vjp
from gradrules.operators.arguments import Leaves
from gradrules.operators.products import Parts
from gradrules.program.prepare import prepare
from gradrules.testing.compare import Comparison, tolerance
from gradrules.testing.probe import Probe, Reached, floats, precision, unvector, vector
from gradrules.testing.raw import raw_fault

Subset = tuple[int, ...]
_MAX_EXHAUSTIVE = 5  # of more leaves, only each alone, all but each, and all are tracked


def check_rule(f: Callable[..., Any], /, *args: object, **kwargs: object) -> None:
    """Raise an AssertionError unless the rules of `f(*args, **kwargs)` match finite differences.

    Every float and complex argument is checked, in both modes, to second order and in replay.
    """
    __tracebackhide__ = True
    if not callable(f):
        raise ArgumentError(f"check_rule takes a function and its arguments, not {f!r}.")
    probe = Probe(f, args, kwargs)
    if not probe.point:
        raise ArgumentError(
            f"this call of {name_of(f)} has no float or complex argument, so there is nothing to "
            "check. Write 2.0 for 2."
        )
    with np.errstate(all="ignore"):
        RuleCheck(probe).everything()


def _subsets(leaves: Sequence[int]) -> list[Subset]:
    n = len(leaves)
    sizes = range(1, n + 1) if n <= _MAX_EXHAUSTIVE else (1, n - 1, n)
    return [subset for size in sizes for subset in itertools.combinations(leaves, size)]


def _random(like: Parts, seed: int) -> Parts:
    return unvector(np.random.default_rng(seed).normal(size=vector(like).size), like)


def _differ(a: Array, b: Array, rtol: float, size: Any = None) -> bool:
    size = np.abs(b) if size is None else size
    atol = rtol * np.max(size, initial=0, where=np.isfinite(size))
    return not np.allclose(a, b, rtol=0, atol=atol, equal_nan=True)


def _worst(a: Plain, b: Plain, name: str) -> str:
    a, b = np.asarray(a), np.asarray(b)
    gaps = np.nan_to_num(np.abs(a * 1.0 - b), nan=np.inf)
    gaps = np.where((a == b) | ((a != a) & (b != b)), 0, gaps)
    index = np.unravel_index(np.argmax(gaps), a.shape)
    entry = name + (f"[{', '.join(map(str, index))}]" if index else "")
    return f"The worst entry is {entry}: {a[index]:.9g} against {b[index]:.9g}."


class RuleCheck:
    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.log: list[Reached] = []
        self.subset: Subset = ()
        self.value = probe({})  # an error of the function's own is not the rule's
        self.outputs = floats(self.value)
        self.eps = precision([*probe.point, *self.outputs])
        self.truths: dict[int, Comparison] = {}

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
            if "read-only" in str(error):
                for call in self.log:
                    if fault := raw_fault(call):
                        self.fail(fault, error)
            self.fail(f"fails {where}. {type(error).__name__}: {error}", error)

    def everything(self) -> None:
        subsets = self.first_order(range(len(self.probe.point)))
        self.second_order(subsets[-1])
        self.replay(subsets[-1])

    def first_order(self, leaves: Sequence[int]) -> list[Subset]:
        """Checks each subset of leaves that has a derivative, and returns those."""
        usable = [i for i in leaves if not self._is_constant(i)]
        checked = [subset for subset in _subsets(usable) if self.one_subset(subset)]
        if not checked:
            self.subset = tuple(leaves)
            with self.blaming("for every argument"):
                self._vjp(self.subset)[1](_random(self.outputs, 0))
            self.fail("has no derivative in any argument.")
        return checked

    def _vjp(self, subset: Subset, parts: Parts | None = None) -> tuple[Any, Any]:
        """The value, and the pullback between lists of float leaves."""
        self.subset, self.log = subset, []
        function = self.probe.of(subset, self.log)
        value, pullback = vjp(function, parts or [self.probe.point[i] for i in subset])
        return value, lambda g: pullback(Leaves(*flatten(value)).like(g))[0]

    def _is_constant(self, leaf: int) -> bool:
        """Whether the rule declines this leaf: it is a keyword, or a NotImplementedTangent."""
        try:
            value, pull = self._vjp((leaf,))
            pull(_random(floats(value), 0))
        except EscapeError:
            return self.probe.is_keyword[leaf]
        except Exception as error:  # any other comes up again, and is reported then
            return isinstance(error, NoRuleError) and "does not implement" in str(error)
        return False

    def one_subset(self, subset: Subset) -> bool:
        with self.blaming("in reverse mode"):
            try:
                value, pull = self._vjp(subset)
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
        for call in self.log[:20]:
            if fault := raw_fault(call):
                self.fail(fault)

    def same_value(self, value: Any) -> None:
        (found, structure), (expected, plain_structure) = flatten(value), flatten(self.value)
        problem = "returns a value that differs from the function's"
        if structure != plain_structure:
            self.fail(f"{problem}: {value!r} against {self.value!r}.")
        paths = structure.paths("value")
        for i, (a, b, path) in enumerate(zip(found, expected, paths, strict=True)):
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
            if _differ(a * 1.0, b * 1.0, tolerance(self.eps) / 10):
                self.fail(f"{problem}. {_worst(a, b, path)}")
            if is_inexact(b) and np.any(wrong := self._small_errors(i, a, b)):
                self.fail(f"{problem}. {_worst(np.where(wrong, a, b), b, path)}")

    def _small_errors(self, leaf: int, a: Plain, b: Plain) -> Any:
        """Where an element is wrong for its own size, and for what it owes to the arguments."""
        rtol, step = tolerance(self.eps) / 10, 2 * self.eps**0.6
        wrong = np.abs(a - b) > rtol * np.abs(b)
        if not np.any(wrong):
            return False
        point, moves = vector(self.probe.point), np.zeros(b.shape)
        for seed in range(3):  # a sum that cancels moves by as much as its terms do
            shift = step * np.random.default_rng(seed).normal(size=point.size)
            moved = self._nearby(unvector(point * (1 + shift), self.probe.point))
            if moved is None:
                return False
            moves = np.maximum(moves, np.abs(flatten(moved)[0][leaf] - b))
        # A value that does not move may be one that rounding has flushed away.
        noise = 100 * self.eps * np.max(np.abs(b), initial=0, where=np.isfinite(b))
        return wrong & (np.abs(a - b) > np.where(moves > 0, rtol * moves / step, noise))

    def _nearby(self, point: Parts) -> object:
        """The plain value at another point, or None if it fails or has another form there."""
        try:
            value = self.probe.at(point)({})
        except Exception:
            return None
        shapes = [[np.shape(y) for y in flatten(each)[0]] for each in (value, self.value)]
        return value if shapes[0] == shapes[1] else None

    def linear(self, pull: Callable[[Parts], Parts]) -> None:
        a, b = _random(self.outputs, 0), _random(self.outputs, 1)
        factor = -(2.0 ** (30 if self.eps < 1e-10 else 12 if self.eps < 1e-5 else 2))
        first, again, other = pull(a), pull(a), pull(b)
        summed = pull([x + y for x, y in zip(a, b, strict=True)])
        scaled = pull([factor * x for x in a])
        for k, leaf in enumerate(self.subset):
            name, t, rtol = self.probe.names[leaf], first[k], tolerance(self.eps)
            if _differ(again[k], t, rtol):
                self.fail(
                    f"gives another tangent for {name} when its pullback is called twice, so it "
                    f"changes what it keeps. {_worst(again[k], t, name)}"
                )
            size = np.abs(t) + np.abs(other[k])
            pairs = (summed[k], t + other[k]), (scaled[k] / factor, t)
            for found, expected in pairs if np.isfinite(size).all() else ():
                # Rounding is all there is to a tangent that cancels to zero.
                if _differ(found, expected, 10 * rtol, size) and not self._is_noise(leaf, size):
                    self.fail(
                        f"has a pullback that is not linear in its cotangent, for {name}. "
                        + _worst(found, expected, name)
                    )

    def _is_noise(self, leaf: int, tangent: Array) -> bool:
        truth = self.truth(leaf)
        sizes = np.repeat(np.ravel(tangent), 1 + np.iscomplexobj(truth.x))
        return bool(np.all(np.abs(truth.directions) @ sizes <= truth.errors.sum(axis=1)))

    def truth(self, leaf: int) -> Comparison:
        probe = self.probe
        if leaf not in self.truths:
            name = probe.names[leaf]
            self.truths[leaf] = Comparison(lambda x: probe({leaf: x}), probe.point[leaf], name)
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
        point, w = [self.probe.point[i] for i in self.subset], _random(self.outputs, 2)
        for k, (leaf, pulled) in enumerate(zip(self.subset, pull(w), strict=True)):
            v = [t if j == k else t * 0 for j, t in enumerate(_random(point, 3))]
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
            agree = abs(ours.sum() - theirs.sum()) <= tolerance(self.eps) * size
            if not agree and np.isfinite(theirs).all():
                if not self._is_noise(leaf, np.abs(pulled) + size):
                    self.fail(
                        f"has a wrong derivative in {self.probe.names[leaf]} in forward mode: it "
                        f"gives {ours.sum() / theirs.sum():.6g} times what reverse mode gives, "
                        "along a random direction."
                    )

    def second_order(self, subset: Subset) -> None:
        w, point = _random(self.outputs, 4), [self.probe.point[i] for i in subset]

        for k, leaf in enumerate(subset):

            def gradient(x: Array, k: int = k) -> Any:
                return self._vjp(subset, [*point[:k], x, *point[k + 1 :]])[1](w)

            with self.blaming("at second order"):
                try:
                    first, pullback = vjp(gradient, point[k])
                    pullback(first)
                    truth = Comparison(gradient, point[k], self.probe.names[leaf])
                    fault = truth.fault(lambda g, p=pullback: p(g)[0])  # type: ignore[misc]
                except NoRuleError:  # it has only a first derivative, and says so
                    continue
                # Differences of a gradient that is only rounding mean nothing.
                if fault and "kink" not in fault and not self._is_noise(leaf, np.abs(first[k])):
                    self.fail(
                        f"has a wrong second derivative in {truth.name}. {fault} Second order "
                        "follows what the pullback uses: look for stop_gradient or a cache there."
                    )

    def replay(self, subset: Subset) -> None:
        """At a new point, the rule must still be right, and a prepared one must agree with it."""
        w, point = _random(self.outputs, 5), self.probe.point
        # One factor keeps signs, order and symmetry, and so most domains.
        moved = [x * (1 - 2.0**-6) if i in subset else x for i, x in enumerate(point)]
        moved = unvector(vector(moved), point)
        try:
            there = RuleCheck(self.probe.at(moved))
        except Exception:  # outside the function's domain
            return
        shapes = [y.shape for y in there.outputs]
        if shapes != [y.shape for y in w] or not np.isfinite(vector(there.outputs)).all():
            return
        with there.blaming("at a new point"):
            there.against_differences(there._vjp(subset)[1], " at a new point nearby")

        def gradient(parts: Parts) -> Any:
            return self._vjp(subset, parts)[1](w)

        with self.blaming("in replay"):
            prepared = prepare(gradient, engine="numpy")
            prepared([point[i] for i in subset])
            new = [moved[i] for i in subset]
            for leaf, a, b in zip(subset, prepared(new), gradient(new), strict=True):
                if _differ(a, b, tolerance(self.eps)) and not self._is_noise(leaf, np.abs(a - b)):
                    name = self.probe.names[leaf]
                    self.fail(
                        f"gives another tangent for {name} in replay by gr.prepare. "
                        f"{_worst(a, b, name)} If it has state, declare it with opaque=True."
                    )
