"""Looking for ties among the comparisons of a region.

A trace cannot look at each turn's values, so the region does that itself. For each topic it counts
the ties, and adds up their gaps with weights that make the sum's derivative exceed 1 if one moves.
That sum is then suspected like any single gap. The bounds are those of `traces/watchful.py`.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.core.operation import traits_of
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import Array, Mask
from gradrules.errors import name_of
from gradrules.program.ir import Step, Var, identity
from gradrules.program.region import (
    FLOAT,
    INT,
    Access,
    Affine,
    Cell,
    Load,
    Ref,
    Region,
    Steps,
    Store,
    has_loop,
    walk,
)
from gradrules.program.regions.activity import Holder, useful
from gradrules.program.regions.decisions import Decision
from gradrules.program.regions.retracing import Retracer
from gradrules.program.regions.tidying import tidied
from gradrules.program.regions.tracer import RegionTracer, Uncapturable, varies
from gradrules.traces.kinks import irregular
from gradrules.traces.ties import (
    COARSE,
    EDGE,
    FINE,
    NARROW,
    SEARCH,
    SIGNS,
    TOLERANCE,
    Topic,
    precision_of,
)
from gradrules.traces.watchful import Watchful

_LESSER = (np.less, np.less_equal)
_WEIGHTS = irregular((1021,), FLOAT)
_NEAR = 1e-10  # of the scale: a wider gap is no tie
_STEPS_OF_A_SEARCH = 10
_SHRINKING = 0.5 ** (1 / 3)  # in each step of a search, at least


def screened(
    region: Region, moving: set[Holder], watchers: Sequence[Watchful], tracer: RegionTracer
) -> tuple[Region, list[Topic]]:
    """The region with two more outputs for each topic: the count of its ties, and the sum."""
    decisions = [
        step
        for step in walk(region.body)
        if type(step) is Decision and not moving.isdisjoint(step.inputs())
    ]
    if not decisions:
        return region, []
    with tracer.alone():
        screen = _Screen(region, tracer, decisions, moving, watchers)
        screen.run(region.body)
        outputs = list(map(screen.copier.ref, region.outputs))
        outputs += [tracer.read(cell)._node for cells in screen.sums.values() for cell in cells]
    body = [*screen.start, *tracer.steps]
    whole = tidied(Region(screen.inputs, body, outputs, region.origin))
    whole.results = len(region.outputs)
    return whole, list(screen.sums)


class _Screen(Retracer):
    def __init__(
        self,
        region: Region,
        tracer: RegionTracer,
        decisions: Sequence[Step],
        moving: set[Holder],
        watchers: Sequence[Watchful],
    ) -> None:
        super().__init__(region, tracer, set())
        self.start: Steps = []
        self.sums: dict[Topic, tuple[Cell, Cell]] = {}
        self._decisions, self._moving = set(decisions), moving
        self._scale, self._order = max(t.scale_of_inputs() for t in watchers), len(watchers)
        self._reach = max(self._scale, *[t._reach for t in watchers])
        self._small_inputs = np.unique([x for t in watchers for x in t._small_inputs if x])
        self._has_loop = has_loop(region.body)
        self._makers: dict[object, Steps] = defaultdict(list)
        for step in walk(region.body):
            for made in [step.cell] if type(step) is Store else step.outputs:
                self._makers[made].append(step)
        self._sizes = {
            ref: self._size_steps(ref) for s in decisions for ref in s.args[:2] if type(ref) is Var
        }
        # Only where no result has a derivative in a size may it be given another slope.
        # Any other adds the slope that it hides to a cell, which the ties of its decisions take.
        results = useful(region.body, region.outputs)
        sizes = [s for each in self._sizes.values() for s in each]
        self._flat = {s for s in sizes if s.outputs[0] not in results}
        others = dict.fromkeys(s for s in sizes if s not in self._flat)
        self._hidden = {s: (self._cell(INT), self._cell(FLOAT)) for s in others}
        self._slopes: list[Cell] = []  # those of the present decision
        self._largest = self._cell(FLOAT)  # of the values that were ordered

    def _size_steps(self, ref: Ref, depth: int = 8) -> Steps:
        """The first steps that make a value a size, such as `abs(u)`, if it is one."""
        found: Steps = []
        for step in self._makers.get(ref, ()) if depth else ():
            traits = traits_of(step.op)
            sources: list[Holder] = [x for x in step.inputs() if x in self._moving]
            is_size = traits.vanishes and sources and not (traits.multilinear and len(sources) < 2)
            keeps_zero = traits.linear or traits.multilinear or traits.linear_in or traits.selects
            if type(step) is Load:
                sources = [step.source] if isinstance(step.source, (Cell, Var)) else []
            elif not (is_size or keeps_zero or type(step) is Store or step.op is identity):
                continue
            deeper = [s for x in sources for s in self._size_steps(x, depth - 1)]
            found += [] if step.op is np.subtract else deeper or [step] * bool(is_size)
        return found

    def _cell(self, dtype: np.dtype[Any]) -> Cell:
        self.start.append(Store(cell := Cell((), dtype), Access.of(()), dtype.type(0)))
        return cell

    def inactive(self, step: Step) -> None:
        super().inactive(step)
        if step in self._flat or step in self._hidden:
            self._give_a_slope(step)
        if step in self._decisions:
            assert type(step) is Decision
            method = _METHODS.get(traits_of(step.op).compares, _Screen._unknown)
            kwargs = {name: self.below(ref) for name, ref in step.kwargs.items()}
            sizes = [s for ref in step.args[:2] if type(ref) is Var for s in self._sizes[ref]]
            self._slopes = [self._hidden[s][1] for s in sizes if s in self._hidden]
            method(self, step, self.below(step.outputs[0]), *map(self.below, step.args), **kwargs)

    def _give_a_slope(self, step: Step) -> None:
        """Let a size that is zero move as its argument does."""
        moving = [var for var in step.inputs() if var in self._moving]
        y, u = self.below(step.outputs[0]), self.below(moving[0])
        if y.dtype.kind != "f" or u.dtype.kind != "f":
            return
        beside = u if u.shape == y.shape else np.sum(u * irregular(u.shape, u.dtype))
        if step in self._flat:
            sloped = np.where((y == 0) & (beside == 0), y + beside, y)
            self.copier.refs[step.outputs[0]] = sloped.astype(y.dtype)._node
            return
        with self.tracer.when(np.any(y == 0) if y.shape else y == 0):
            self._add_up(self._hidden[step], np.where((y == 0) & (beside == 0), beside, 0))

    def _add_up(self, cells: tuple[Cell, Cell], values: Array) -> None:
        """Count a turn, and add its values with weights, so that none cancel."""
        tracer, (count, total) = self.tracer, cells
        turn = tracer.read(count) % len(_WEIGHTS)
        weight = tracer.load(_WEIGHTS, Access.of((), Affine(0, [(turn._node, 1)])), _WEIGHTS[0])
        values = values * irregular(values.shape, FLOAT) if values.shape else values
        tracer.store(total, weight * np.sum(np.real(values)), add=True)
        tracer.store(count, 1, add=True)

    def _noise_at_zero(self, precision: float) -> Any:
        """The terms that cancelled in a zero may be as large as any input or ordered value."""
        largest = np.maximum(self.tracer.read(self._largest), self._reach)
        return np.minimum(precision**0.77 * largest, 1e-3)

    def _tie(self, topic: Topic, a: Any, b: Any, tied: Mask, needed: Any = 0.0) -> None:
        if topic not in self.sums:
            self.sums[topic] = self._cell(INT), self._cell(FLOAT)
        tracer, precision = self.tracer, precision_of(a, b)
        with tracer.when(np.any(tied) if tied.shape else tied):
            size = np.maximum(np.abs(a), np.abs(b)) * np.float64(1)
            noise = np.where(size > 0, precision**0.57 * size, self._noise_at_zero(precision))
            weights = 1 / np.maximum(np.maximum(needed, noise), 1e-150)
            tied, gaps = tied & (size < np.inf), a - b
            if self._slopes and all(varies(x) or not np.all(x) for x in (a, b)):
                gaps = gaps + np.where(size == 0, sum(map(tracer.read, self._slopes)), 0)
            gaps = np.where(tied, stop_gradient(np.where(tied, weights, 0)) * gaps, 0)
            self._add_up(self.sums[topic], gaps)

    def _ordering(self, step: Decision, result: Any, a: Any, b: Any = 0.0) -> None:
        if not all(np.asarray(getattr(x, "_value", x)).dtype.kind in "fiub" for x in (a, b)):
            return
        x, y = (np.ravel(v)[0] if np.shape(v) else v for v in (a, b))
        gap, size = np.abs(x - y), np.abs(x) + np.abs(y)
        run, scale = self._cell(INT), size + self._widened_scale(step, x, y)
        with self.tracer.when(gap < 0.01 * scale) as otherwise:
            if step.purpose.steers:
                self._tie(step.topic._replace(kind="search"), x, y, gap >= 0, gap / COARSE)
            else:
                self._search(step, x, y, run, scale)
            if step.op not in SIGNS and not result.shape:
                self._branch(step, a, b, gap, size, scale)
        otherwise.append(Store(run, Access.of(()), np.int64(0)))
        if result.shape and step.op not in SIGNS:
            self._mask(step, result, a, b)

    def _widened_scale(self, step: Decision, a: Any, b: Any) -> Any:
        """The terms that cancelled in a gap may be as large as any value ordered so far.

        Of two moving sides the smaller counts, since the other may be a start such as 1e30.
        """
        refs = [step.args[SIGNS[step.op]]] if step.op in SIGNS else step.args
        sides = [x for x, ref in zip((a, b), refs, strict=False) if self._moves(ref)]
        size = stop_gradient(functools.reduce(np.minimum, map(np.abs, sides))) * np.float64(1)
        largest = self.tracer.read(self._largest)
        largest = np.where((size > largest) & (size < np.inf), size, largest)
        self.tracer.store(self._largest, largest)
        return largest + self._scale

    def _moves(self, ref: Ref) -> bool:
        return type(ref) is Var and ref in self._moving

    def _search(self, step: Decision, a: Any, b: Any, run: Cell, scale: Array) -> None:
        """Orderings that close in on a tie from both sides, as bisection's do."""
        tracer, gap = self.tracer, stop_gradient(a - b) * np.float64(1)
        cells = run, self._cell(INT), self._cell(FLOAT), self._cell(FLOAT)
        length, crossings, envelope, last = map(tracer.read, cells)
        was_near = length > 0
        goes_on = was_near & (np.abs(gap) < envelope)
        length = np.where(goes_on, length + 1, 1)
        crossings = np.where(goes_on, crossings + ((gap > 0) != (last > 0)), 0)
        envelope = np.where(goes_on, _SHRINKING * envelope, 3 * np.abs(gap))
        for cell, value in zip(cells, (length, crossings, envelope, gap), strict=True):
            tracer.store(cell, value)
        width = 32 * np.maximum(np.abs(gap), np.abs(last))
        ends = (length >= _STEPS_OF_A_SEARCH) & (crossings > 2)
        ends = ends & (30 * np.abs(gap) < 0.01 * scale)  # as `Narrowing` asks
        self._tie(step.topic._replace(kind="search"), a, b, ends, width / SEARCH)

    def _branch(
        self, step: Decision, a: Any, b: Any, gap: Array, size: Array, scale: Array
    ) -> None:
        in_band: Mask = np.False_
        for i, (u, bound) in enumerate(((a, b), (b, a))):
            if self._is_size(step.args[i]):
                widest = FINE if self._moves(step.args[1 - i]) else TOLERANCE
                within = (u >= 0) & (u < bound) & (bound <= widest)
            elif self._is_one_of_two_bounds(step, i):
                u, bound = u - np.rint(bound), abs(bound - np.rint(bound))
                within = np.abs(u) < bound
            else:
                continue
            in_band = in_band | within
            self._band(step, u, bound, within)
        precision = precision_of(a, b)
        near = max(_NEAR, 100 * precision)
        is_apart = (gap > 100 * near * size) & (gap <= 0.9 * size)  # two numbers in small units
        tied = (gap <= near * scale) & ~is_apart & ~in_band
        self._tie(step.topic._replace(kind="branch"), a, b, tied, gap / max(EDGE, 2 * precision))

    def _is_size(self, ref: Ref) -> bool:
        return type(ref) is Var and bool(self._sizes[ref])

    def _is_one_of_two_bounds(self, step: Decision, i: int) -> bool:
        """Whether this may be a part of `-tolerance < u < tolerance`, around any whole number."""
        u, bound = step.args[i], step.args[1 - i]
        if type(bound) is Var or not (
            abs(bound) < 2**52 and 0 < abs(bound - np.rint(bound)) <= TOLERANCE
        ):
            return False
        pairs = [
            pair for s in self._decisions if s.args[1:] for pair in (s.args[:2], s.args[1::-1])
        ]
        others = [y for x, y in pairs if x is u and type(y) is not Var and not np.shape(y)]
        mirrored = 2 * np.rint(bound) - bound
        return not self._has_loop or any(
            abs(y - mirrored) < abs(bound - mirrored) / 1000 for y in others
        )

    def _band(self, step: Decision, u: Any, band: Any, within: Mask) -> None:
        """Within a tolerance, a long enough series does no harm."""
        if type(within) is np.bool_ or not _is_float(u) or step.purpose.degree >= self._order:
            return
        needed = np.minimum(band / EDGE, np.maximum(band / NARROW, NARROW * min(self._scale, 1)))
        needed = np.maximum(needed, self._noise_at_zero(precision_of(u, 0)))
        if self._small_inputs.size:  # such an input stands for zero, however it moves
            size = stop_gradient(np.abs(u))
            is_input = np.any(np.reshape(size, (*size.shape, 1)) == self._small_inputs, axis=-1)
            needed = np.where(is_input, np.minimum(needed, NARROW * size), needed)
        self._tie(step.topic._replace(kind="tolerance"), u, 0.0, within, needed)

    def _mask(self, step: Decision, result: Any, a: Any, b: Any) -> None:
        """An ordering of arrays follows the convention at kinks, but for a narrow band."""
        purpose = step.purpose
        for i, (u, bound) in enumerate(((a, b), (b, a))):
            is_narrow = type(step.args[1 - i]) is Var or 0 < np.max(bound) <= FINE
            if is_narrow and self._is_size(step.args[i]):
                within = (result if (step.op in _LESSER) == (i == 0) else ~result) & (bound <= FINE)
                if purpose.needs_all:
                    self._band(step, u, bound, np.broadcast_to(np.all(within), within.shape))
                elif purpose.is_of_length and not np.shape(bound):
                    self._band(step, u, bound, within)

    def _sign(self, step: Decision, result: Any, a: Any) -> None:
        if self._order > 1:  # it may make a kink, as in `np.sign(u) * u`
            self.tracer.forbid(a == 0)
        if "sign" in step.purpose.equated:
            self._tie(step.topic._replace(kind="special"), a, 0.0, a == 0)
        self._ordering(step, result, a)

    def _direction(self, step: Decision, result: Any, *args: Any) -> None:
        if self._moves(step.args[i := SIGNS[step.op]]):
            self._ordering(step, result, args[i])

    def _equality(self, step: Decision, result: Any, a: Any, b: Any) -> None:
        if step.args[0] is step.args[1]:
            self._nan(step, result, a)
        else:
            tied = result if step.op is np.equal else ~result
            self._tie(step.topic._replace(kind="special"), a, b, tied)

    def _closeness(
        self,
        step: Decision,
        result: Any,
        a: Any,
        b: Any,
        rtol: Any = 1e-5,
        atol: Any = 1e-8,
        **_: object,
    ) -> None:
        centre = np.abs(b)
        typical = np.where(centre != 0, centre, min(self._scale, 1.0))
        needed = np.maximum((atol + rtol * centre) / NARROW, NARROW * typical)
        tied = np.broadcast_to(result, np.broadcast_shapes(np.shape(a), np.shape(b)))
        self._tie(step.topic._replace(kind="special"), a, b, tied, needed)

    def _truth(self, step: Decision, result: Any, *args: Any, **_: object) -> None:
        for a in filter(_is_float, args[: getattr(step.op, "nin", 1)]):
            tied = (a == 0) & ~np.all(result) if step.op is np.any else a == 0
            self._tie(step.topic._replace(kind="special"), a, 0.0, tied)

    def _nan(self, step: Decision, result: Any, a: Any) -> None:
        """Such a test is one for zero, if a 0 / 0 made the NaN. The trace knows of earlier ones."""
        self._tie(step.topic._replace(kind="nan"), a, 0.0, np.isnan(a))

    def _rounding(
        self, step: Decision, result: Any, a: Any, decimals: int = 0, **_: object
    ) -> None:
        if decimals > 3 and step.purpose.equated:
            self._unknown(step)

    def _unknown(self, step: Decision, *_: object, **__: object) -> None:
        raise Uncapturable(f"the ties of {name_of(step.op)} at {step.line} cannot be found")

    @functools.cached_property
    def _tests_for_nan(self) -> bool:
        tests = [traits_of(step.op).compares is Watchful.nan for step in self._decisions]
        return any(tests) or any(s.args[1:] and s.args[0] is s.args[1] for s in self._decisions)

    def copy(self, step: Step) -> Any:
        new = super().copy(step)
        if step.op is np.divide and self._tests_for_nan and type(step.args[1]) is Var:
            a, b = map(self.below, step.args)
            self.tracer.forbid((a == 0) & (b == 0))
        return new


_METHODS: dict[object, Any] = {
    Watchful.ordering: _Screen._ordering,
    Watchful.sign: _Screen._sign,
    Watchful.direction: _Screen._direction,
    Watchful.equality: _Screen._equality,
    Watchful.closeness: _Screen._closeness,
    Watchful.truth: _Screen._truth,
    Watchful.truths: _Screen._truth,
    Watchful.nan: _Screen._nan,
    Watchful.rounding: _Screen._rounding,
}


def _is_float(value: object) -> bool:
    return getattr(value, "dtype", INT).kind in "fc"
