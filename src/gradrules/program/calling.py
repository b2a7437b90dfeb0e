"""One traced call of a prepared function, with its source followed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from gradrules.callstack import is_deliberate
from gradrules.core.containers import flatten, map_data
from gradrules.core.levels import Box, concrete
from gradrules.core.operands import unbox_objects
from gradrules.core.values import Function
from gradrules.errors import ArgumentError, GradRulesError, name_of
from gradrules.program.outside.own_changes import OwnChanges
from gradrules.program.outside.reads import Place, Read, argument
from gradrules.program.outside.tracing import CopiesDiverged, Outside
from gradrules.program.outside.unseen import run_as_it_is
from gradrules.program.outside.writes import ArgumentContainers, apply_effects, assigns_into_shared
from gradrules.program.recording import as_program, as_traced, parameters_of, read_arguments
from gradrules.program.region import Unroll
from gradrules.program.regions.ledger import Ledger
from gradrules.program.tracer import Tracer


class Follower(Protocol):
    """Extension point for `overdubbing`, which rewrites source."""

    def __call__(self, function: Function, outside: Outside | None) -> Function:
        """A function that does the same from rewritten code, which reports to `outside`."""

    def as_seen(self, value: object) -> object:
        """A value, with its filled arrays replaced by their boxes."""


followers: list[Follower] = []


@dataclass(frozen=True)
class ForReplay:
    """What `prepare` asks of a trace, beyond a program of the arguments alone."""

    changes: str
    promoted: set[str]  # the names of outside arrays that are to be inputs
    earlier: Sequence[Read] = ()  # what its other traces read
    is_unsteady: bool = False  # several paths have been traced already


class TracedCall:
    """Calls the function at once, and keeps its `result` and its `program`.

    Whatever works on plain values must be traceable. So after an error that tracing may have
    caused, the call is undone and tried with less: first without boxes in place of outside values,
    and then without rewriting.
    """

    def __init__(
        self,
        function: Function,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        ledger: Ledger,
        purpose: ForReplay | None = None,
    ) -> None:
        self.ledger = ledger
        self._function, self._arguments, self._purpose = function, (args, kwargs), purpose
        self._containers = ArgumentContainers(())
        error = self._attempt(boxes=purpose is not None, rewritten=True)
        if error is not None and (self.outside.boxes or self.outside.streams.drawn):
            error = self._attempt(boxes=False, rewritten=True)
        if error is not None and self._attempt(boxes=False, rewritten=False) is not None:
            self.outside.undo()
            raise error
        if purpose is not None and assigns_into_shared(
            self.outside.effects, (args, kwargs), self.outside.known
        ):
            raise ArgumentError(
                f"{name_of(function)} assigns into a container that it also reaches in another "
                "way, which a prepared function cannot do. Pass it a copy."
            )
        watches = purpose is not None and purpose.changes == "warn"
        self.own_changes = OwnChanges(self.outside, watches)
        self._finish_effects()

    def _attempt(self, boxes: bool, rewritten: bool) -> Exception | None:
        """Trace until no region asks to be unrolled. Returns an error that less may avoid."""
        while True:
            if hasattr(self, "outside"):
                self.outside.undo()
                self._containers.restore()
            self.ledger.begin()
            try:
                self._trace(boxes, rewritten)
                if self.ledger.spoiled is None:
                    return None
                self.ledger.restart(self.ledger.spoiled)
            except Unroll as unroll:
                self.ledger.restart(unroll)
            except Exception as error:
                self.ledger.hear_of_error(error, self.tracer.doubts)
                if self.ledger.spoiled is not None:
                    self.ledger.restart(self.ledger.spoiled)
                elif _is_final(error, self.outside):
                    self.outside.write_back()
                    raise
                else:
                    return error

    def _trace(self, boxes: bool, rewritten: bool) -> None:
        follower, (args, kwargs), purpose = followers[0], self._arguments, self._purpose
        asked = purpose or ForReplay("ignore", set())
        with Tracer(checks=purpose is not None) as tracer:
            self.tracer, tracer.is_unsteady = tracer, asked.is_unsteady
            tracer.keeps_objects = not rewritten
            promoted = asked.promoted if boxes else None
            outside = self.outside = Outside(
                tracer, asked.changes == "follow", asked.earlier, promoted, self.ledger
            )
            tracer.doubts.objection = self.ledger.spoil
            shown = self._meet_objects(read_arguments(args, kwargs)[2])
            start = len(tracer.inputs)
            traced = as_traced(args, kwargs, tracer, None if purpose is None else shown)
            self.inputs = tracer.inputs[start:]
            parameters, self._containers = parameters_of(traced), ArgumentContainers(traced)
            pairs = zip(flatten(traced)[0], flatten((args, kwargs))[0], strict=False)
            outside.arguments = {id(box): x for box, x in pairs if type(x) is np.ndarray}
            outside.root(self._function, name_of(self._function))
            if not rewritten:
                run_as_it_is(outside, self._function, flatten(traced)[0])
            function = follower(self._function, outside) if rewritten else self._function
            result = function(*traced[0], **traced[1])
            result = outside.read_through(result)
            outputs = outside.finish(result, follower.as_seen)
            self.result = result = map_data(unbox_objects, result)
            outside.effects += self._containers.effects(
                lambda value: outside.template(value, outputs, follower.as_seen)
            )
            self._outputs = [value for _, value in outputs.values()]
            tracer.inputs = [*self.inputs, *outside.variables, *outside.streams.drawn]
            if purpose is not None and outside.effects:
                tracer.check_result(result)
                result = result, self._outputs
            self.program = as_program(tracer, result, parameters)

    @property
    def read_inputs(self) -> list[object]:
        """The values of the inputs that are not arguments."""
        plain = map(concrete, self.outside.boxes.values())
        return [x if type(x) is np.ndarray else np.asarray(x)[()] for x in plain]

    def _meet_objects(self, objects: list[object]) -> Callable[[object], object]:
        """Note the objects among the arguments. Returns a map from each to its stand-in."""
        outside, shown = self.outside, {}
        for position, value in enumerate(objects):
            name = f"the argument {type(value).__name__}"
            read = outside.add(name, Place(argument, objects, position), value, None, True, True)
            shown[id(value)] = read.shown
        return lambda leaf: shown.get(id(leaf), leaf)

    def _finish_effects(self) -> None:
        """Make the writes that went to copies on the real objects, and leave no boxes in those."""
        self.result = map_data(plain_copy, self.result)
        if self._purpose is not None:
            self._containers.restore()
            holders, results = [r.value for r in self.outside.holders], self._outputs
            results = list(map(plain_copy, results))
            effects = self.outside.effects
            if not self.outside.boxes:  # then nothing that it stored outside is a copy
                effects = [effect for effect in effects if effect.is_of_argument]
            apply_effects(effects, results, holders, self._arguments, True)


def _is_final(error: Exception, outside: Outside) -> bool:
    """Whether the plain call would raise it too, so that there is no use in trying otherwise."""
    if isinstance(
        error, (Warning, ArithmeticError, IndexError, MemoryError, np.linalg.LinAlgError)
    ):
        return True
    if isinstance(error, (GradRulesError, CopiesDiverged, TypeError, AttributeError)):
        return False
    return error is outside.tracer.plain_error or (is_deliberate(error) and not outside.boxes)


def plain_copy(leaf: object) -> object:
    leaf = concrete(leaf) if isinstance(leaf, Box) else leaf
    return leaf.copy() if type(leaf) is np.ndarray else leaf
