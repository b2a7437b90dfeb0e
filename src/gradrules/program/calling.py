"""One traced call of a prepared function, with its source followed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from gradrules.core.containers import flatten, map_leaves
from gradrules.core.levels import Box, concrete
from gradrules.core.operands import unbox_objects
from gradrules.core.values import Function
from gradrules.errors import name_of
from gradrules.program.outside.reads import Place, Read, argument
from gradrules.program.outside.tracing import Outside
from gradrules.program.outside.writes import ArgumentContainers, apply_effects
from gradrules.program.recording import as_program, as_traced, parameters_of, read_arguments
from gradrules.program.tracer import Tracer


class Follower(Protocol):
    """Extension point for `overdubbing`, which rewrites source."""

    def __call__(self, function: Function, outside: Outside | None) -> Function:
        """A function that does the same from rewritten code, which reports to `outside`."""

    def as_seen(self, value: object) -> object:
        """A value, with its filled arrays replaced by their boxes."""


followers: list[Follower] = []


class TracedCall:
    """With `promoted` None, only the arguments' own floats and arrays are inputs."""

    def __init__(
        self,
        function: Function,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        *,
        follows: bool = False,
        earlier: Iterable[Read] = (),
        promoted: set[str] | None = None,
        replayed: bool = False,
    ) -> None:
        self._function, self._arguments, self._replayed = function, (args, kwargs), replayed
        earlier = list(earlier)
        try:
            self._trace(follows, earlier, promoted)
        except Exception as error:
            outside = self.outside
            if isinstance(error, Warning) or not (outside.boxes or outside.drawn):
                raise
            # Some code could not take a box for what has always been a constant to it.
            outside.undo()
            self._containers.restore()
            self._trace(follows, earlier, None)
        self.work_arrays = self.outside.settle()
        self._finish_effects()

    def _trace(self, follows: bool, earlier: list[Read], promoted: set[str] | None) -> None:
        follower, (args, kwargs) = followers[0], self._arguments
        with Tracer(checks=self._replayed) as tracer:
            outside = self.outside = Outside(tracer, follows, earlier, promoted)
            shown = self._meet_objects(read_arguments(args, kwargs)[2])
            start = len(tracer.inputs)
            traced = as_traced(args, kwargs, tracer, shown if self._replayed else None)
            self.tracer, self.inputs = tracer, tracer.inputs[start:]
            parameters, self._containers = parameters_of(traced), ArgumentContainers(traced)
            pairs = zip(flatten(traced)[0], flatten((args, kwargs))[0], strict=False)
            outside.arguments = {id(box): x for box, x in pairs if type(x) is np.ndarray}
            outside.root(self._function, name_of(self._function))
            result = follower(self._function, outside)(*traced[0], **traced[1])
            self.result = result = map_leaves(unbox_objects, result)
            self._outputs = outputs = outside.finish(result, follower.as_seen)
            outside.effects += self._containers.effects(
                lambda value: outside.template(follower.as_seen(value), outputs)
            )
            tracer.inputs = [*self.inputs, *outside.variables, *outside.drawn]
            if self._replayed and outside.effects:
                tracer.check_result(result)
                result = result, outputs
            self.program = as_program(tracer, result, parameters)

    @property
    def read_inputs(self) -> list[object]:
        """The values of the inputs that are not arguments."""
        plain = map(concrete, self.outside.boxes.values())
        return [x if type(x) is np.ndarray else np.asarray(x)[()] for x in plain]

    def _meet_objects(self, objects: list[object]) -> Callable[[object], object]:
        outside, shown = self.outside, {}
        for position, value in enumerate(objects):
            name = f"argument {type(value).__name__}"
            read = outside.add(name, Place(argument, objects, position), value, None, True, True)
            shown[id(value)] = read.shown
        return lambda leaf: shown.get(id(leaf), leaf)

    def _finish_effects(self) -> None:
        """Some went to copies."""
        self.result = map_leaves(plain_copy, self.result)
        if self._replayed:
            self._containers.restore()
            values, results = (
                [r.value for r in self.outside.holders],
                map(plain_copy, self._outputs),
            )
            apply_effects(self.outside.effects, list(results), values, self._arguments, True)


def plain_copy(leaf: object) -> object:
    leaf = concrete(leaf) if isinstance(leaf, Box) else leaf
    return leaf.copy() if type(leaf) is np.ndarray else leaf
