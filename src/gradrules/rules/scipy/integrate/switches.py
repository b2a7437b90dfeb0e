"""The decisions of a callback `f(t, y, theta)`, read from its trace, and where they flip.

A callback is smooth as long as each decision stays on its side. Where one flips, the callback may
jump, and the jump's place moves with the decision's *gap*.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.core.containers import flatten
from gradrules.core.levels import Box
from gradrules.core.operation import traits_of
from gradrules.core.stopping import stop_gradient, users_stops
from gradrules.core.values import Function, Plain
from gradrules.errors import GradRulesError
from gradrules.overdubbing.compiled import underivable
from gradrules.program.engines.python import compile_python
from gradrules.program.ir import GuardMiss, Step, Var, guard
from gradrules.program.passes.dead_code import remove_dead_code
from gradrules.program.program import Program
from gradrules.program.recording import trace
from gradrules.traces.dual import Dual

Point = tuple[Any, Plain, Plain, list[Any]]  # t, y, theta, fixed
Sides = list[bytes]
_MAX_PATHS = 64  # that are kept: any other is traced again when it is met


class _Kind(NamedTuple):
    side: Function | None  # of the call's arguments; None for its result
    # Of the flipped element, the sides before and after, and the arguments. Only its slopes count.
    gap: Function | None


def _elementwise(level: Function) -> Function:
    def gap(i: int, before: Plain, after: Plain, *args: Any, **_: object) -> Any:
        return np.ravel(np.broadcast_to(level(*args), before.shape))[i]

    return gap


def _first(a: Any, *_: object) -> Any:
    return a


def _order(a: Any, b: Any) -> Any:
    """A tie is a side of its own, since the slope there is the mean of the others'."""
    return np.greater(a, b).astype(np.int8) - np.less(a, b)


def _from_edge(
    i: int, before: Plain, after: Plain, edges: Any, v: Any, *_: object, **__: object
) -> Any:
    return np.ravel(v)[i] - edges[min(before.flat[i], after.flat[i])]


def _between_rivals(i: int, before: Plain, after: Plain, x: Any, *_: object, **__: object) -> Any:
    return x[before.flat[i]] - x[after.flat[i]] if np.ndim(x) == 1 else None


def _between_extremes(i: int, before: Plain, after: Plain, x: Any, *_: object, **__: object) -> Any:
    return np.ravel(x)[np.argmax(before & ~after)] - np.ravel(x)[np.argmax(after & ~before)]


def _is_extreme(extreme: Function) -> Function:
    return lambda x, axis=None, **_: x == extreme(x, axis, keepdims=True)


_DIFFERENCE, _RATIO, _ITSELF = map(_elementwise, (operator.sub, operator.truediv, _first))
_JUMPS: dict[object, _Kind] = {
    **dict.fromkeys(
        (np.less, np.less_equal, np.greater, np.greater_equal), _Kind(None, _DIFFERENCE)
    ),
    **dict.fromkeys((np.floor, np.ceil, np.trunc, np.rint, np.fix, np.round), _Kind(None, _ITSELF)),
    **dict.fromkeys((np.sign, np.signbit, np.heaviside), _Kind(None, _ITSELF)),
    **dict.fromkeys((np.argmax, np.argmin, np.argsort), _Kind(None, _between_rivals)),
    np.floor_divide: _Kind(None, _RATIO),
    np.remainder: _Kind(np.floor_divide, _RATIO),
    np.fmod: _Kind(lambda a, b: np.trunc(a / b), _RATIO),
    np.modf: _Kind(np.trunc, _ITSELF),
    np.copysign: _Kind(lambda a, b: np.signbit(b), _elementwise(lambda a, b: b)),
    np.arctan2: _Kind(lambda y, x: np.signbit(y), _ITSELF),
    np.searchsorted: _Kind(None, _from_edge),
    np.digitize: _Kind(None, lambda *a, **_: _from_edge(*a[:3], a[4], a[3])),
}
_KINKS: dict[object, _Kind] = {
    **dict.fromkeys((np.maximum, np.minimum, np.fmax, np.fmin), _Kind(_order, _DIFFERENCE)),
    **dict.fromkeys(
        (np.absolute, np.fabs), _Kind(lambda a: np.isreal(a) * _order(np.real(a), 0), _ITSELF)
    ),
    np.max: _Kind(_is_extreme(np.max), _between_extremes),
    np.min: _Kind(_is_extreme(np.min), _between_extremes),
    np.sort: _Kind(lambda x, axis=-1, **_: np.argsort(x, axis), _between_rivals),
}
_UNKNOWN = _Kind(None, None)


class _CallbackPath:
    """One path through a callback's branches, with the decisions that are made on it."""

    def __init__(self, program: Program, has_kinks: bool, held: list[Any]) -> None:
        """`held` has the values whose derivatives the user has stopped."""
        self.program = program = remove_dead_code(program)
        self.held = {box._node for box in held if isinstance(box, Box) and box._trace.records}
        self.decisions: list[tuple[Step, _Kind]] = []
        self.is_opaque = self.is_for_one_point = False
        whole_numbers: set[Var] = set()
        for step in program:
            if step.op is guard:
                is_decided = step.args[0].dtype.kind not in "fc" or step.args[0] in whole_numbers
                self.decisions += [(step, _Kind(_first, None))] * is_decided
                self.is_for_one_point |= not is_decided
            elif (kind := _kind_of(step, has_kinks)) is not None:
                self.decisions.append((step, kind))
                whole_numbers.update(step.outputs if traits_of(step.op).constant else ())
            self.is_opaque |= step.op is underivable or (
                step.sealed and step.op is not stop_gradient
            )
        self.is_opaque |= self.is_for_one_point
        calls = [(tuple(step.args), step.kwargs) for step, _ in self.decisions]
        steps = _leading_to(program, [step for step, _ in self.decisions])
        self._calls = compile_python(_returning(program, steps, calls), quiet=False)

    def sides(self, point: Point) -> list[Plain]:
        calls = self._calls(*point[:3], *point[3])
        return [
            np.asarray((kind.side or step.op)(*args, **kwargs))
            for (step, kind), (args, kwargs) in zip(self.decisions, calls, strict=True)
        ]


def _kind_of(step: Step, has_kinks: bool) -> _Kind | None:
    if not any(var.dtype.kind in "fc" for var in step.inputs()):
        return None
    if step.op is np.astype and step.outputs[0].dtype.kind not in "fc":
        return _Kind(lambda a, dtype, **_: a.astype(dtype), _ITSELF)
    if (kind := _JUMPS.get(step.op) or (_KINKS.get(step.op) if has_kinks else None)) is not None:
        return kind
    traits = traits_of(step.op)
    return _UNKNOWN if traits.constant and not traits.about_form else None


def _returning(program: Program, steps: list[Step], result: object) -> Program:
    outputs, structure = flatten(result)
    return dataclasses.replace(program, steps=steps, outputs=outputs, structure=structure)


def _leading_to(program: Program, ends: list[Step], until: object = None) -> list[Step]:
    """Those steps, and the ones that they need, but not what a call of `until` needs."""
    wanted, steps = set(ends), []
    needed: set[Var] = set()
    for step in reversed(program.steps):
        if step in wanted or not needed.isdisjoint(step.outputs):
            needed.update(() if step.op is until else step.inputs())
            steps.append(step)
    return steps[::-1]


def _sources(program: Program, end: Step, until: object = None) -> set[Var]:
    steps = _leading_to(program, [end], until)
    return {var for step in steps if step.op is not until for var in step.inputs()}


def _moves(program: Program, step: Step) -> bool:
    """Whether a derivative in the state or the parameters reaches it."""
    return not _sources(program, step, until=stop_gradient).isdisjoint(program.inputs[1:3])


def _reconnected(path: _CallbackPath, decision: Step) -> Program:
    """The program without the `stop_gradient`s that built-in rules put before this decision.

    They decide on constants, as a density does at the end of its support, but the place does move.
    """
    program, opened = path.program, dict[Step, Step]()
    makers = {var: step for step in program for var in step.outputs}
    waiting = decision.inputs()
    while waiting:
        if (maker := makers.get(waiting.pop())) is None or _moves(program, maker):
            continue
        steps = _leading_to(program, [maker], until=stop_gradient)
        for stop in [step for step in steps if step.op is stop_gradient]:
            (result,) = stop.outputs
            if stop not in opened and result not in path.held and result.dtype.kind in "fc":
                opened[stop] = Step(np.positive, stop.args, {}, stop.outputs)
                waiting += stop.inputs()
    return dataclasses.replace(program, steps=[opened.get(step, step) for step in program])


class Flip:
    """The first decision that differs between two points. Those after it may only follow."""

    def __init__(self, path: _CallbackPath, before: list[Plain], after: list[Plain]) -> None:
        pairs = enumerate(zip(before, after, strict=False))
        k = next((k for k, (a, b) in pairs if a.tobytes() != b.tobytes()), len(before) - 1)
        self._step, self._kind = path.decisions[k]
        self._program = _reconnected(path, self._step)
        self._sides = before[k], after[min(k, len(after) - 1)]
        self.reads_state = path.program.inputs[1] in _sources(self._program, self._step)
        self.moves = _moves(self._program, self._step)
        self.name = "a decision" if self._step.op is guard else self._step.name

    def gap(self, *point: Any) -> Any:
        """What crosses a fixed level at the flip, if that is known. The point may be tracked."""
        before, after = self._sides
        if self._kind.gap is None or before.shape != after.shape:
            return None
        steps = _leading_to(self._program, [self._step])[:-1]
        call = tuple(self._step.args), self._step.kwargs
        args, kwargs = _returning(self._program, steps, call)(*point)
        return self._kind.gap(int(np.argmax(before != after)), before, after, *args, **kwargs)


class Switches:
    """The sides of a callback's decisions, at any point. With `has_kinks`, `abs` makes one too."""

    def __init__(self, function: Function, has_kinks: bool) -> None:
        self._function, self._has_kinks = function, has_kinks
        self._paths: list[_CallbackPath] = []
        self.length = 1  # of its longest trace
        self.is_straight = False  # it is known to make no decision
        self.is_opaque = False  # it calls code whose decisions cannot be seen

    def _as_differentiated(self, t: Any, y: Any, theta: Any, fixed: list[Any]) -> Any:
        """The callback on tracked values, so that it meets the same rules as the derivative."""
        with Dual() as dual:
            return dual.open(self._function(t, dual.lift(y), dual.lift(theta), fixed))

    def _look(self, point: Point) -> tuple[_CallbackPath, list[Plain]]:
        point = np.float64(point[0]), *point[1:]
        for path in (paths := self._paths):
            try:
                sides = path.sides(point)
            except (GuardMiss, IndexError):
                continue
            if path is not paths[0]:
                self._paths = [path, *[other for other in paths if other is not path]]
            return path, sides
        with users_stops() as held:
            program = trace(self._as_differentiated, *point)
        path = _CallbackPath(program, self._has_kinks, held)
        self._paths = paths if path.is_for_one_point else [path, *paths[:_MAX_PATHS]]
        self.length = max(self.length, len(path.program))
        self.is_opaque |= path.is_opaque
        self.is_straight = not (paths or path.decisions or path.is_for_one_point)
        return path, path.sides(point)

    def sides(self, point: Point) -> Sides | None:
        """None outside the callback's domain."""
        if self.is_straight:
            return []
        try:
            return [side.tobytes() for side in self._look(point)[1]]
        except (ArithmeticError, IndexError, ValueError) as error:
            if isinstance(error, GradRulesError):
                raise
            return None

    def flip(self, before: Point, after: Point) -> Flip | None:
        """None if there is no decision to tell of: compiled code has then taken another way."""
        path, sides = self._look(before)
        return Flip(path, sides, self._look(after)[1]) if sides else None

    def crossings(
        self, along: Callable[[float], Point], places: Sequence[float], resolution: float
    ) -> Iterator[tuple[float, float]]:
        """In order, the two sides of each flip on a curve that shows at some of its `places`."""
        low, present = places[0], self.sides(along(places[0]))
        for end in () if self.is_straight else places[1:]:
            final = self.sides(along(end))
            while present is not None and present != final:
                high, beyond = end, final
                while abs(high - low) > resolution and low != (middle := (low + high) / 2) != high:
                    if (found := self.sides(along(middle))) == present:
                        low = middle
                    else:
                        high, beyond = middle, found
                if beyond is not None:
                    yield low, high
                low, present = high, beyond
            low, present = end, final
