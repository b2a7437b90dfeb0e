"""All that one trace does outside of its inputs: reads, and with them writes and draws."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

import numpy as np

from gradrules.arrays.labelled import has_labels
from gradrules.arrays.views import was_written
from gradrules.core.containers import LEAF, flatten, open_container
from gradrules.core.levels import Box, concrete, recording_trace
from gradrules.core.reachable import MISSING, Reachable, attributes_of
from gradrules.core.rebinding import Setting, Usage
from gradrules.core.values import Function, Plain
from gradrules.dispatch.lookup import RuleSet
from gradrules.program.ir import Var
from gradrules.program.outside import contents, opening, unseen
from gradrules.program.outside.definitions import watch_definitions
from gradrules.program.outside.draws import (
    global_generators,
)
from gradrules.program.outside.reader import Reader
from gradrules.program.outside.reads import Care, Loader, Place, Read, attribute, item
from gradrules.program.outside.streams import Streams
from gradrules.program.outside.writes import Assignment, Effect, Held, Outputs, Template, put
from gradrules.program.region import every_step
from gradrules.program.regions.ledger import Ledger
from gradrules.program.tracer import Tracer


class CopiesDiverged(Exception):
    """The function wrote to the copy of an array that it also reaches in another way."""


class Outside(Reader):
    def __init__(
        self,
        tracer: Tracer,
        follows: bool,
        earlier: Iterable[Read],
        promoted: set[str] | None,
        ledger: Ledger,
    ) -> None:
        super().__init__(tracer, follows, earlier, promoted)
        self.ledger = ledger
        self.assignments: dict[object, Assignment] = {}
        self.effects: list[Effect] = []
        self.holders: dict[Read, int] = {}  # that effects go to, or store
        self.written: set[Read] = set()
        self.streams = Streams(self)
        self.arguments: dict[int, Plain] = {}  # the arrays among them, by the ids of their boxes
        self.identities: list[tuple[Var, Read, bool]] = []  # `argument is outside`, and the answer
        self.passed_a_rule = False  # by calling its function, as an eager call does
        self.wants_rules = False  # the user asked for overdub
        self.filled: set[Read] = set()  # arrays that got traced values
        tracer.outside = self
        for name, generator in global_generators().items():
            self.root(generator, name)

    def met(self, read: Read) -> None:
        self.streams.meet(read)

    def drawing_for_itself(self) -> AbstractContextManager[None]:
        return self.streams.excusing_draws()

    def note_rule(self, function: object, arguments: Iterable[object]) -> None:
        unseen.run_as_it_is(self, function, arguments, is_rule=True)

    def read_through(self, value: object) -> Any:
        return opening.read_through(self, value)

    def is_older(self, value: object) -> bool:
        return id(value) in self.known

    def assignment(self, place: Place, parent: Read | None) -> Assignment | None:
        """Hear that the function may store to a place. None if that is its own."""
        if (found := self.assignments.get(place.identity)) is None:
            if id(place.holder) in self.born:
                return None
            found = Assignment(place, parent, place.load(), self.follows_at(place, parent))
            self.assignments[place.identity] = found
        return found

    def storing(self, place: Place, parent: Read | None) -> None:
        """Hear of a store. One that does not end an augmented assignment makes it no counter."""
        if (assignment := self.assignment(place, parent)) is not None:
            assignment.is_counter &= assignment.phase is not None
            assignment.is_done, assignment.phase = True, None

    def updating(self, place: Place, parent: Read | None, counts: bool) -> None:
        """The start of an augmented assignment, which with `counts` adds a fixed integer."""
        assignment = self.assignment(place, parent)
        if assignment is None or place.identity in self.reads:
            return
        if assignment.is_counter or not assignment.is_done:
            value = place.load()
            is_number = contents.is_atom(value) or (isinstance(value, Box) and not value.shape)
            is_free = (counts and type(value) is int) or (is_number and not assignment.is_followed)
            assignment.is_counter, assignment.phase = is_free, "loading" if is_free else None
            if assignment.is_done and not is_free:
                self._read_counter(assignment)

    def is_own(self, place: Place, parent: Read | None, value: object) -> bool:
        if (assignment := self.assignments.get(place.identity)) is None:
            return super().is_own(place, parent, value)
        if assignment.phase == "loading":
            assignment.phase = "storing"
            return True
        if assignment.is_counter and assignment.is_done:
            self._read_counter(assignment)
        assignment.is_counter = False
        return assignment.is_done or value is not assignment.old

    def _read_counter(self, assignment: Assignment) -> None:
        """What seemed a mere counter is used, so its value before the call was a read after all."""
        place, parent = assignment.place, assignment.parent
        name = str(place.key) if parent is None else f"{parent.name}.{place.key}"
        name = f"{parent.name}[{place.key!r}]" if parent and place.loader is item else name
        self.add(name, place, assignment.old, parent, None).is_unseen = False

    def finish(self, result: object, as_seen: Callable[[object], object]) -> Outputs:
        """When the function has returned. Gives the values that its effects need."""
        unseen.hand_over(self, [result], deep=False)
        outputs: Outputs = {}
        for action, holder, place, value in list(self._changes()):
            self._add_effect(action, holder, place, self.template(value, outputs, as_seen))
        for read, (items, _) in list(self.before.items()):
            if items is not None and not read.is_opened:
                self.fix(read, deep=True)
        for read in list(self.known.values()):
            if contents.is_table(read.value) and not read.is_opened:
                self.fix(read, deep=False)
            if isinstance(read.value, np.ndarray) and as_seen(read.value) is not read.value:
                self.filled.add(read)
            if read.is_input and has_labels(read.value) and _is_inside(read.shown, result):
                raise CopiesDiverged  # a column is returned as it is
        unseen.hand_over(self, [], deep=True)
        watch_definitions(self)
        self._fill_arrays(outputs)
        self.streams.finish()
        self.obstruct(self.tracer.given_objects.conflict())
        return outputs

    def template(
        self, value: object, outputs: Outputs, as_seen: Callable[[object], object]
    ) -> Template:
        value = as_seen(self._with_held(value))
        for leaf in flatten(value)[0]:
            is_reusable = type(leaf) is Held or contents.is_atom(leaf) or leaf is MISSING
            if not (is_reusable or isinstance(leaf, Box) or type(leaf) is np.ndarray):
                self.obstruct(f"it stores a new {type(leaf).__name__}")
            if isinstance(leaf, np.ndarray) and self._is_view_of_outside(concrete(leaf)):
                if self.boxes:
                    raise CopiesDiverged
                self.obstruct("it stores a view of an array that it has read")
        return Template.of(value, outputs)

    def _is_view_of_outside(self, array: Plain) -> bool:
        shown = [concrete(read.shown) for read in self.known.values() if array.base is not None]
        return any(type(x) is np.ndarray and np.may_share_memory(array, x) for x in shown)

    def _with_held(self, value: object) -> object:
        """A value with `Held` in place of the outside objects in it."""
        read = self.known.get(id(value))
        if read is not None and type(read.value) not in contents.FLOATS:
            return Held(self._position(read))
        if (opened := open_container(value)) is None:
            return value
        parts = list(opened[1])
        shell = flatten(value)[1]._replace(children=(LEAF,) * len(parts))
        return shell.build(map(self._with_held, parts))

    def _position(self, read: Read) -> int:
        read.raise_care(Care.FOLLOWED)
        return self.holders.setdefault(read, len(self.holders))

    def _changes(self) -> Iterator[tuple[str, Read | None, Place, object]]:
        """Each change that is followed: what is done, through which read, where, and with what."""
        for read in [read for read in self.before if read.follows]:
            for place, old in self._differing(read):  # made by other means than an assignment
                if place.identity in self.assignments:
                    continue
                if isinstance(place.holder, list) and old is not MISSING:
                    self.obstruct(f"it reorders or shortens the list {read.name}")
                action = "append" if isinstance(place.holder, list) else "store"
                yield action, read, place, place.load()
        for each in self.assignments.values():
            now: Any = each.place.load()
            old = self.reads.get(each.place.identity)
            is_followed = each.is_followed or (old is not None and old.is_input)  # a work array
            if is_followed and (each.is_done or now is not each.old):
                action, value = ("add", now - each.old) if each.is_counter else ("store", now)
                is_found = each.parent is not None and each.parent.value is each.place.holder
                yield action, each.parent if is_found else None, each.place, value

    def _add_effect(self, action: Any, holder: Read | None, place: Place, value: Template) -> None:
        position = None if holder is None else self._position(holder)
        self.effects.append(Effect(action, position, place, value))
        self.written.update([] if holder is None else [holder])

    def _differing(self, read: Read) -> Iterator[tuple[Place, object]]:
        """The places in a holder that have changed, with what they held."""
        holder, (items, attributes) = read.value, self.before[read]
        pairs: list[tuple[Loader, dict[Any, object], dict[Any, object]]] = [
            (item, _by_key(items), _by_key(None if items is None else contents.items_of(holder))),
            (attribute, attributes, attributes_of(holder)),
        ]
        for loader, old, new in pairs:
            for key in old | new:
                if old.get(key, MISSING) is not new.get(key, MISSING):
                    if loader is attribute or isinstance(holder, (list, dict)):
                        yield Place(loader, holder, key), old.get(key, MISSING)

    def _fill_arrays(self, outputs: Outputs) -> None:
        """The function wrote to copies of the arrays that are inputs."""
        written = [read for read, box in self.boxes.items() if was_written(box)]
        reached = self._check_rules(bool(written)) + list(self.arguments.values())
        for read in written:
            others = [r.value for r in self.reads.values() if (r.same_as or r) is not read]
            arrays = [*reached, *[each for each in others if isinstance(each, np.ndarray)]]
            if read.is_fixed or any(np.may_share_memory(read.value, each) for each in arrays):
                raise CopiesDiverged
            self._add_effect("fill", read, read.place, Template.of(self.boxes[read], outputs))

    def _check_rules(self, has_written: bool) -> list[Plain]:
        """A replay reads first and writes last, so code that it calls between must not share those
        variables. Returns the arrays that such code can reach.
        """
        sealed = [step for step in every_step(self.tracer.steps) if step.sealed and step.keep]
        followed = [
            read.place for read in self.reads.values() if read.follows and not read.is_unseen
        ]
        stored = [effect.place for effect in self.effects if effect.action != "append"]
        if not sealed or not (followed or stored or has_written or self.streams.draws):
            return []
        ruled = [op for op in self.tracer.consulted if isinstance(op.rules, RuleSet)]
        code = [[op.function, *[rule.function for rule in op.rules.rules]] for op in ruled]  # type: ignore[union-attr]
        given = [x for step in sealed for x in flatten(list(step.args))[0] if id(x) in self.known]
        found = Reachable(code, given, [step.op for step in sealed], watching=True)
        reached = {id(value) for _, _, _, value in found.references}
        self.streams.note_reached_by_rules(reached)
        usage = Usage(found)
        shared = {
            (id(x), key): Setting(place, key, None)
            for owner, place, key, _ in found.references
            for x in (owner, place)
            if place is not None
        }
        for place in (*stored, *followed):
            setting = shared.get((id(place.holder), place.key)) if type(place.key) is str else None
            if setting is not None and (any(place is x for x in stored) or usage.assigns(setting)):
                self.obstruct(f"it shares the variable {place.key} with a primitive or a rule")
        return found.arrays

    def write_back(self) -> None:
        """After an error, the arrays are left as the plain call would leave them."""
        for read, box in self.boxes.items():
            if was_written(box):
                read.value[...] = concrete(box)

    def undo(self) -> None:
        """Put back what the function changed, so that it can be traced again in another way."""
        for each in self.assignments.values():
            if not isinstance(each.place.holder, list):
                put(each.place, each.old)
        for read, (items, _) in self.before.items():
            if isinstance(read.value, list):
                list.__init__(read.value, items)
            for place, old in list(self._differing(read)):
                put(place, old)
        self.streams.undo()
        for read in self.reads.values():
            if type(read.kept) is np.ndarray and not read.is_earlier:
                if not read.has_same_contents():
                    read.value[...] = read.kept


def _is_inside(part: object, value: object) -> bool:
    opened = None if part is value else open_container(value)
    return part is value or (opened is not None and any(_is_inside(part, x) for x in opened[1]))


def _by_key(items: Any) -> dict[object, object]:
    return items if type(items) is dict else dict(enumerate(items or ()))


def current() -> Outside | None:
    """That of the `prepare` which this thread is in, unless it is inside a sealed call."""
    return getattr(recording_trace(), "outside", None)


def note_run(function: FunctionType) -> None:
    """Tell the `prepare` that this thread is in, if any, of a function that is to run."""
    if (outside := current()) is not None:
        outside.note_run(function)


def drawn(method: Function, generator: object, /, *args: object, **kwargs: object) -> Any:
    """`method(generator, ...)`, as a draw that a replay may make again."""
    outside = current()
    if outside is None or (read := outside.known.get(id(generator))) is None:
        return method(generator, *args, **kwargs)
    return outside.streams.draw(read, method, args, kwargs)
