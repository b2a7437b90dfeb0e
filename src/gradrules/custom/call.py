"""One call of a user's rule, at any depth of nesting.

Below the calling trace, the arguments are plain, traced by `prepare`, or tracked by an outer
derivative. Code is *followed* if it runs on such boxes, and *sealed* if it is instead called on
plain values: `prepare` then calls it afresh, and an outer derivative of it is an error.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradrules.arrays.loans import data_in, frozen, is_array, lend, was_overwritten
from gradrules.arrays.overwritten import Writes, note_write, standing_for
from gradrules.callstack import Place, Site
from gradrules.core.containers import COMMON_LEAVES, flatten, map_leaves
from gradrules.core.levels import (
    Box,
    Trace,
    call_watchers,
    concrete,
    is_tracked,
    recording_trace,
)
from gradrules.core.linear_maps import Derivative, Wanted
from gradrules.core.tangents import Spec
from gradrules.core.values import Function
from gradrules.custom.body import ArgumentForm, Body, RuleMap
from gradrules.custom.checks import checked_value
from gradrules.custom.derivative import RuleDerivative, tracked_through, unknown_beyond
from gradrules.custom.foreign import (
    FAILED,
    agrees_with_plain,
    attempt,
    call_sealed,
    without_closed_boxes,
)
from gradrules.custom.mutation import Source
from gradrules.custom.partials import Partials, ScalarBody, SeveralPartials
from gradrules.custom.rule import Rule
from gradrules.custom.side_effects import (
    attempt_cleanly,
    hidden_parts,
    tell_if_hidden,
    unseen_writes,
)
from gradrules.errors import name_of
from gradrules.signature import Binding

_ARRAY, _DOUBLE = np.ndarray, np.float64
_NUMBERS = {_DOUBLE, float, int}
# A call as the user wrote it: its highest trace, the callee, and the arguments.
Written = tuple[Trace, Function, Sequence[Any], dict[str, Any]]


@dataclass(slots=True)
class Route:
    """What is the same for all the calls that are spelled alike and reach one rule."""

    rule: Rule
    binding: Binding
    opaque: bool
    primitive: Function
    one_level_down: Callable[[Written], tuple[Any, Writes]]
    mutated: Sequence[Source]  # among the rule's own arguments
    direct: Function | None  # the function, if the rule takes the call's arguments as they come
    flat: ArgumentForm  # that of a call with no container
    body_class: type[Body] = field(init=False)
    may_write: bool = field(init=False)  # to an argument, as no call has yet shown otherwise

    def __post_init__(self) -> None:
        self.body_class = ScalarBody if self.rule.kind == "scalar" else Body
        self.may_write = not (self.opaque or self.mutated)

    def leaves_of(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], ArgumentForm]:
        """The rule's arguments, taken apart for a trace."""
        if not kwargs and COMMON_LEAVES.issuperset(map(type, args)):
            return args, self.flat
        opens_all = self.rule.is_forward  # a pushforward is given zeros for each float
        parts = [data_in(value, opens_all) for value in (*args, *kwargs.values())]
        form = ArgumentForm([structure for _, structure in parts], list(kwargs), self.mutated)
        form.originals = *args, *kwargs.values()
        return [leaf for leaves, _ in parts for leaf in leaves], form


class RuleCall:
    """A rule with its arguments, taken apart into `leaves` for a trace."""

    __slots__ = ("body", "leaves", "place", "route", "writes", "written")
    writes: Writes

    def __init__(
        self,
        route: Route,
        leaves: Sequence[Any],
        form: ArgumentForm,
        written: Written,
        place: Place | Site,
    ) -> None:
        self.route, self.leaves, self.written = route, leaves, written
        self.place, self.writes = place, ()
        self.body = route.body_class(route.rule, form, place)

    def linearize(self, wanted: Wanted) -> tuple[Any, Derivative]:
        body = self.body
        body.wanted = wanted
        leaves: list[Any] = []
        has_arrays = False
        for leaf in self.leaves:
            if wanted[len(leaves)] is not None:
                leaf = leaf._open()
            leaves.append(leaf)
            if type(leaf) not in _NUMBERS:
                has_arrays = True
        if has_arrays or call_watchers:
            if call_watchers and recording_trace() is not None:
                return self._on_boxes(leaves)
            for leaf in leaves:
                if type(leaf) is not _ARRAY and isinstance(leaf, Box):
                    return self._on_boxes(leaves)
            lent = list(map(lend, leaves))
        else:
            lent = leaves
        if type(body) is ScalarBody:
            return self._elementwise(body, leaves, lent)
        value, linear = body.run_below(None, lent)
        if has_arrays:
            self._find_writes(lent, leaves)
        return value, RuleDerivative(body, (), linear, linear)

    def _find_writes(self, lent: Sequence[Any], leaves: Sequence[Any]) -> None:
        for i, copy in enumerate(lent):
            if was_overwritten(copy, leaves[i]):
                self.writes = [*self.writes, (self.leaves[i], copy)]

    def note_writes(self, value: object) -> None:
        """Once the call is on its trace, which needs the arguments as they were."""
        if not self.writes:
            plain, route = list(map(concrete, self.leaves)), self.route
            if any(map(is_array, plain)):
                written = unseen_writes(self.body, plain, value, route.primitive)
                self.writes = [(self.leaves[i], plain[i]) for i in written]
            route.may_write = bool(self.writes)
        paths = dict(zip(map(id, self.leaves), self.body.paths(), strict=True))
        for leaf, contents in self.writes:
            note_write(leaf, contents, name_of(self.route.primitive), paths.get(id(leaf)))

    def _value_below(self) -> Any:
        value, self.writes = self.route.one_level_down(self.written)
        self.body.may_return_argument = True
        return self._owned(value)

    def _owned(self, value: object) -> Any:
        """A checked copy of a primitive's value, which may be a buffer that it uses again."""
        if type(value) is _ARRAY and value.dtype.kind == "f":
            return value.copy("K")
        leaves, structure = checked_value(without_closed_boxes(value), self.body.rule)
        return structure.build(leaves)

    def _sealed_run(self, leaves: list[Any]) -> tuple[Any, Any]:
        result, writes = call_sealed(self.body.run, leaves)
        self.writes = standing_for(writes, leaves, self.leaves)
        return result  # type: ignore[no-any-return]

    def _on_boxes(self, leaves: list[Any]) -> tuple[Any, Derivative]:
        """`linearize`, where a lower trace sees the call too."""
        body, route = self.body, self.route
        body.wanted = body.specs  # which keep nothing of the trace alive
        leaves = [x if like else frozen(x) for x, like in zip(leaves, body.wanted, strict=True)]
        if isinstance(body, ScalarBody):
            return self._elementwise_on_boxes(body, leaves)
        derivative, code = RuleDerivative(body, leaves), (body.rule.function, *leaves)
        if not any(map(is_tracked, leaves)):  # no trace below differentiates
            trial = functools.partial(self._run_with_trial, leaves)
            result = FAILED if route.opaque else attempt_cleanly(trial, code)
            if result is FAILED:
                value, derivative.sealed = self._sealed_run(leaves)
            else:
                value, derivative.followed = result
        elif route.opaque:
            # It may run only once, so that one run serves the outer levels too.
            body.wanted = [
                Spec.of(leaf) if is_tracked(leaf) else spec
                for leaf, spec in zip(leaves, body.wanted, strict=True)
            ]
            value, derivative.sealed = self._sealed_run(leaves)
            value = tracked_through(derivative.sealed, value, leaves, body)
        else:
            # An outer level must differentiate the value by the rule too, not through its body.
            value = self._value_below()
            tell_if_hidden(body, leaves, route.primitive)
            result = attempt(lambda: body.run(*map(lend, leaves)), True, derivative.causes, code)
            derivative.followed = None if result is FAILED else result[1]
        return value, derivative

    def _run_with_trial(self, leaves: list[Any]) -> tuple[Any, RuleMap]:
        """Value and map must come from the same call, so both are followed or neither is."""
        body, recorder = self.body, recording_trace()
        if recorder is not None and recorder.verbatim:
            return FAILED  # type: ignore[no-any-return]
        lent = list(map(lend, leaves))
        value, linear = body.run(*lent)
        self._find_writes(lent, leaves)
        if recorder is None:  # under `interpret`, where nothing is replayed
            return value, linear
        if hidden_parts(body, leaves, self.route.primitive):
            return FAILED  # type: ignore[no-any-return]
        mark = recorder.mark()  # try the map now, since later it is too late to seal the call
        with np.errstate(all="ignore"):
            linear([None if s is None else recorder.lift(s.zeros() + 1) for s in linear.sources])
        if not recorder.guarded_since(mark):
            recorder.discard_since(mark)
        if not agrees_with_plain(value, lambda *plain: body.run(*plain)[0], leaves):
            return FAILED  # type: ignore[no-any-return]
        return value, linear

    def _elementwise(
        self, body: ScalarBody, leaves: list[Any], lent: list[Any]
    ) -> tuple[Any, Derivative]:
        function = self.route.direct if body.form.is_flat else None
        value = self._value_below() if function is None else None
        closed = body.rule.fence.close(None)
        try:
            if function is not None:
                if type(value := function(*lent)) is not _DOUBLE:
                    body.note_returned(value, lent)
                    value = self._owned(value)
                if lent is not leaves:
                    self._find_writes(lent, leaves)
                    lent = list(map(lend, leaves)) if self.writes else lent
            if type(value) is _DOUBLE:
                return value, Partials(body, body.fenced_partials(value, lent))
            partials = body.fenced_partials(map_leaves(lend, value), lent)
        finally:
            for trace in closed:
                trace.closed = None
        return value, (SeveralPartials if isinstance(value, tuple) else Partials)(body, partials)

    def _elementwise_on_boxes(self, body: ScalarBody, leaves: list[Any]) -> tuple[Any, Derivative]:
        route, value = self.route, self._value_below()
        inputs = [*flatten(value)[0], *leaves]
        nested = any(map(is_tracked, inputs))
        causes: list[Exception] = []
        partials = FAILED
        if nested and not route.opaque:
            tell_if_hidden(body, leaves, route.primitive)
        is_replayed = not nested and recording_trace() is not None
        if not route.opaque and not (is_replayed and hidden_parts(body, leaves, route.primitive)):
            partials = attempt(
                lambda: body.partials(map_leaves(lend, value), *map(lend, leaves)),
                nested,
                causes,
                (body.rule.function, *leaves),
            )
        if partials is FAILED:
            partials = call_sealed(body.partials, [value, *leaves])[0]
            partials = unknown_beyond(partials, inputs, body, causes)
        return value, (SeveralPartials if isinstance(value, tuple) else Partials)(body, partials)
