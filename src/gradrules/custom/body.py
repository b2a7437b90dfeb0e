"""Running a user's def, and the pullback or pushforward that it returns, with every check."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from gradrules.arrays.loans import MemoryOrder, able_to_hold, is_array, order_of, private_copy
from gradrules.callstack import PACKAGE, Place, Site, package_of, site_of
from gradrules.core.containers import LEAF, Structure
from gradrules.core.levels import Trace, recording_trace, this_thread, top_trace
from gradrules.core.linear_maps import Wanted
from gradrules.core.operands import is_inexact
from gradrules.core.rebuilt import RebuiltArguments
from gradrules.core.tangents import Spec
from gradrules.core.values import Function
from gradrules.custom.both_modes import Marks, ReadyMade
from gradrules.custom.checks import TangentReader, check_count, checked_value, value_and_map
from gradrules.custom.foreign import without_closed_boxes
from gradrules.custom.maps import LinearMap
from gradrules.custom.mutation import Copies, Source
from gradrules.custom.on_copies import OnCopies
from gradrules.custom.rule import Rule
from gradrules.custom.shallow import ShallowWatch, watch_over
from gradrules.custom.watch import Watch
from gradrules.errors import describe, name_of
from gradrules.traces.sweep import FLOAT

_ARRAY, _DOUBLE = np.ndarray, np.float64


class ArgumentForm:
    """How the arguments of a rule's def are made of flat leaves."""

    originals: Sequence[object] = ()  # the caller's own, until the def has been called for them

    def __init__(
        self, structures: list[Structure], keywords: list[str], mutated: Sequence[Source] = ()
    ) -> None:
        self.structures, self.keywords, self.mutated = structures, keywords, mutated
        self.count = len(structures) - len(keywords)  # of the positional ones
        self.is_flat = not (keywords or mutated) and all(s is LEAF for s in structures)

    def arguments(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        remaining = iter(leaves)
        values = [next(remaining) if s is LEAF else s._build(remaining) for s in self.structures]
        return values[: self.count], dict(zip(self.keywords, values[self.count :], strict=True))


class Body:
    """A rule's def as a function of flat leaves. It holds no values, so `prepare` can keep it.

    Whoever calls it lends it the arrays. See `arrays/loans.py`.
    """

    wanted: Wanted  # for each leaf whose tangent is needed, something of its shape and dtype
    may_return_argument = False

    def __init__(self, rule: Rule, form: ArgumentForm, place: Place | Site) -> None:
        self.rule, self.form, self.place = rule, form, place

    def __repr__(self) -> str:
        return f"the rule {describe(self.rule.function)}"

    @property
    def line(self) -> str:
        return str(site_of(self.place))

    @property
    def specs(self) -> list[Spec | None]:
        return [None if like is None else Spec(like.shape, like.dtype) for like in self.wanted]

    def name(self, position: int) -> str:
        signature = self.rule.signature
        if self.rule.takes_function:
            if position == 0:
                return signature.skipped[0].name if signature.skipped else "the function"
            position -= 1
        return signature.name(position)

    def names(self) -> list[str]:
        return [self.name(position) for position in range(self.form.count)]

    def paths(self) -> list[str]:
        """How the def would spell each leaf."""
        labelled = zip(self.form.structures, [*self.names(), *self.form.keywords], strict=True)
        return [path for structure, label in labelled for path in structure.paths(label)]

    def blame(self, error: Exception, part: str) -> None:
        error.add_note(
            f"gradrules: in {part} {describe(self.rule.function)}, called at {self.line}"
        )

    def note_returned(self, value: object, leaves: Sequence[Any]) -> None:
        """A function that returns its own argument has probably worked in place."""
        for part in value if type(value) is tuple else (value,):
            for leaf in leaves:
                if part is leaf:
                    self.may_return_argument = True

    def run(self, *leaves: Any) -> tuple[Any, RuleMap]:
        return self.run_below(top_trace(leaves), leaves)

    def run_below(self, top: Trace | None, leaves: Sequence[Any]) -> tuple[Any, RuleMap]:
        """The value and the map, given the highest trace among the leaves."""
        rule = self.rule
        on_copies = None
        closed = rule.fence.close(top)
        try:
            try:
                if rule.is_ready_made:
                    result, on_copies = self._call_ready_made(rule.function, leaves)
                else:
                    result = rule.function(*leaves) if self.form.is_flat else self._call(leaves)
            except Exception as error:
                self.blame(error, "the rule")
                raise
            value, function = value_and_map(result, rule)
            linear = RuleMap(self, function, top, watch_over(function, rule, leaves))
            if type(value) is not _DOUBLE:
                self.note_returned(value, leaves)
                value = linear.accept(value)
            if rule.is_forward:
                linear.inputs, linear.orders = _forms(leaves)
            if on_copies is not None:  # only now, so that the map is shown them as they were
                on_copies.pass_on_writes()
        finally:
            for trace in closed:
                trace.closed = None
        return value, linear

    def _call_ready_made(
        self, ready: ReadyMade, leaves: Sequence[Any]
    ) -> tuple[object, OnCopies | None]:
        form, on_copies = self.form, None
        values, keywords = form.arguments(leaves)
        tracked = (like is not None for like in self.wanted)
        flags = [Marks(s, islice(tracked, s.size())) for s in form.structures[: form.count]]
        if form.structures[0] is LEAF and callable(values[0]) and package_of(values[0]) != PACKAGE:
            values[0] = on_copies = OnCopies(values[0], values[1:], keywords)
        return ready.linearize(self.rule.is_forward, flags, values, keywords), on_copies

    def _call(self, leaves: Sequence[Any]) -> object:
        form, function = self.form, self.rule.function
        values, keywords = form.arguments(leaves)
        if not form.mutated:
            if not form.originals:
                return function(*values, **keywords)
            rebuilt, form.originals = (
                RebuiltArguments(form.originals, (*values, *keywords.values())),
                (),
            )
            result = function(*values, **keywords)
            rebuilt.pass_back(name_of(function))
            return result
        copies = Copies(form.mutated, values, keywords)
        value, linear = value_and_map(function(*copies.args, **copies.kwargs), self.rule)
        return copies.pure_result(function, value), linear


class RuleMap(LinearMap):
    """The pullback or pushforward that one run of a rule returned, with its checks."""

    # The defaults are those of the commonest map: the pullback of one double.
    structure: Structure = LEAF  # of the value
    results: Sequence[Spec | None] = (Spec((), FLOAT),)  # of its leaves
    inputs = results  # of the leaves that the function is given
    # Compiled code finds a tangent's elements where those of its array were.
    orders: Sequence[MemoryOrder | None] = (None,)
    lifts = False  # it writes boxes into what it is given, so that must be boxed too

    def __init__(
        self, body: Body, function: Function, top: Trace | None, watch: Watch | ShallowWatch | None
    ) -> None:
        self.body, self.function, self.top, self.watch = body, function, top, watch

    def accept(self, value: Any) -> object:
        """The rule's value, checked and copied."""
        if type(value) is _ARRAY and value.ndim == 1 and value.dtype is FLOAT:
            self.inputs = self.results = (tuple.__new__(Spec, (value.shape, FLOAT)),)
            return value.copy()
        outputs, self.structure = checked_value(without_closed_boxes(value), self.body.rule)
        self.results, self.orders = _forms(outputs)
        self.inputs = self.results
        return self.structure.build(outputs)

    @property
    def sources(self) -> Sequence[Spec | None]:
        return self.body.specs if self.body.rule.is_forward else self.results

    @property
    def targets(self) -> Sequence[Spec | None]:
        return self.results if self.body.rule.is_forward else self.body.specs

    def describe(self) -> str:
        return f"{self._part()} {describe(self.body.rule.function)}"

    def origin(self) -> tuple[Rule, str]:
        return self.body.rule, self.body.line

    def _part(self) -> str:
        return "the pushforward of" if self.body.rule.is_forward else "the pullback of"

    def __call__(self, parts: Sequence[Any]) -> list[Any]:
        given: list[Any] = []
        for i, spec in enumerate(self.inputs):
            part = parts[i]
            if spec is None:
                part = None
            elif type(part) is not _DOUBLE:
                part = private_copy(spec.zeros() if part is None else part, self.orders[i] or "C")
            given.append(part)
        return self.apply(given)

    def apply(self, given: list[Any]) -> list[Any]:
        """The map at values that it may keep or overwrite."""
        closed: Sequence[Trace] = ()
        if this_thread.traces:
            top = top_trace(given)
            if top is None or (self.top is not None and self.top.level > top.level):
                top = self.top
            if self.lifts and (host := top or recording_trace()) is not None:
                given = [able_to_hold(host, part) for part in given]
            closed = self.body.rule.fence.close(top)
        try:
            if self.watch is None:
                return self.read(self.function, given)
            return self.watch.show(self.read, given)
        except Exception as error:
            self.body.blame(error, self._part())
            raise
        finally:
            for trace in closed:
                trace.closed = None

    def read(self, function: Function, given: list[Any]) -> list[Any]:
        """The checked leaves of what `function`, which is the map itself, returns."""
        body = self.body
        form = body.form
        if body.rule.is_forward:
            return self._read_pushed(function, given)
        if self.structure is LEAF:
            result = function(given[0])
        else:
            g = self.structure.build(given)
            result = function(*g) if form.mutated else function(g)
        if form.is_flat and (plain := plain_tangents(result, body.wanted)) is not None:
            return plain
        check_count(result, body.names, form.count, lambda: (self.describe(), "tangent"))
        reader = TangentReader(self.targets, self.describe)
        for position, tangent in enumerate(result):
            reader.read(tangent, form.structures[position], functools.partial(body.name, position))
        leaves = reader.leaves + [None] * (len(body.wanted) - len(reader.leaves))
        return without_closed_boxes(leaves)  # type: ignore[no-any-return]

    def _read_pushed(self, function: Function, given: list[Any]) -> list[Any]:
        form, remaining = self.body.form, iter(given)
        result = function(*[s._build(remaining) for s in form.structures[: form.count]])
        reader = TangentReader(self.results, self.describe, is_forward=True)
        if not form.mutated:
            reader.read(result, self.structure, lambda: "the value")
        else:
            names = ["the value", *[self._mutated_name(source) for source in form.mutated]]
            check_count(result, lambda: names, len(names), lambda: (self.describe(), "tangent"))
            for tangent, structure, name in zip(
                result, self.structure.children, names, strict=True
            ):
                reader.read(tangent, structure, name.__str__)
        return without_closed_boxes(reader.leaves)  # type: ignore[no-any-return]

    def _mutated_name(self, source: Source) -> str:
        return f"the final {self.body.name(source) if isinstance(source, int) else source}"


def _forms(leaves: Sequence[Any]) -> tuple[list[Spec | None], list[MemoryOrder | None]]:
    specs = [Spec.of(leaf) if is_inexact(leaf) else None for leaf in leaves]
    return specs, [order_of(leaf) if is_array(leaf) else None for leaf in leaves]


def plain_tangents(result: object, wanted: Wanted) -> list[Any] | None:
    """Copies of the tangents, if they are doubles of the right shapes and so need no reader."""
    if type(result) is not tuple or len(result) != len(wanted):
        return None
    tangents: list[Any] = []
    for like in wanted:
        tangent = result[len(tangents)]
        if like is None or tangent is None:
            tangent = None
        elif type(tangent) is not _DOUBLE or like.shape:
            if type(tangent) is not _ARRAY or tangent.shape != like.shape:
                return None
            if tangent.dtype is not FLOAT:
                return None
            tangent = tangent.copy("K")
        tangents.append(tangent)
    return tangents
