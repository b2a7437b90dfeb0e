"""Running a `scalar_rule`'s def, and the derivative that its partials give."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.core.containers import LEAF, flatten
from gradrules.core.levels import Fence, top_trace
from gradrules.core.linear_maps import Derivative, Elementwise, Pulled, Wanted
from gradrules.core.operands import is_inexact, is_number, shape_of
from gradrules.core.operation import Operation
from gradrules.core.tangents import conjugate
from gradrules.core.values import Plain, Shape
from gradrules.custom.body import Body, plain_tangents
from gradrules.custom.checks import TangentReader, check_count
from gradrules.custom.foreign import without_closed_boxes
from gradrules.errors import TangentError, count, describe

_ARRAY, _DOUBLE = np.ndarray, np.float64


class ScalarBody(Body):
    @property
    def _who(self) -> str:
        return f"the scalar rule {describe(self.rule.function)}"

    def partials(self, value: object, *leaves: Any) -> list[Any]:
        """For each result in turn, its partial derivative in each leaf, or None."""
        with Fence(self.rule.function, top_trace([*flatten(value)[0], *leaves])):
            return self.fenced_partials(value, leaves)

    def fenced_partials(self, value: Any, leaves: Sequence[Any]) -> list[Any]:
        """`partials`, for a caller that has closed the traces above the leaves."""
        is_plain = type(value) is _DOUBLE or (type(value) is _ARRAY and value.dtype.kind == "f")
        if not is_plain:
            self._check_value(value)
        try:
            if self.form.is_flat:
                result = self.rule.function(value, *leaves)
            else:
                values, keywords = self.form.arguments(leaves)
                result, is_plain = self.rule.function(value, *values, **keywords), False
        except Exception as error:
            self.blame(error, "the rule")
            raise
        if is_plain:  # the usual result needs no reader
            found = plain_tangents(result if type(result) is tuple else (result,), self.wanted)
            if found is not None:
                for partial in found:
                    if partial is not None and partial.shape != value.shape:
                        break
                else:
                    return found
        if not isinstance(value, tuple):
            return self._read(result, value)
        if not isinstance(result, tuple) or len(result) != len(value):
            raise TangentError(
                f"{self._who} must return a tuple with {count(len(value), 'row')}, one for "
                "each result. A row is the tuple of that result's partials, or None."
            )
        return [p for row, y in zip(result, value, strict=True) for p in self._read(row, y)]

    def _check_value(self, value: object) -> None:
        results = value if isinstance(value, tuple) else (value,)
        shapes = {shape_of(result) for result in results if is_inexact(result)}
        if not all(map(is_number, results)) or len(shapes) > 1:
            raise TangentError(
                f"{self._who} needs a function whose result is one number or array, or a tuple of "
                "them with one shape. Use @gr.grad for other functions."
            )

    def _read(self, row: Any, result: object) -> list[Any]:
        """The partials of one result."""
        form, specs, shape = self.form, self.specs, shape_of(result)
        if row is None and (form.count > 1 or not is_inexact(result)):
            row = (None,) * form.count
        if form.count == 1 and not isinstance(row, (tuple, list)):
            row = (row,)
        check_count(row, self.names, form.count, lambda: (self._who, "partial"))
        reader = TangentReader((), lambda: self._who)
        found: list[Any] = []
        for position, structure in enumerate(form.structures):
            own = specs[len(found) : len(found) + structure.size()]
            name = functools.partial(self.name, position)
            partial = reader.forced(row[position], name) if any(own) else None
            if partial is not None:
                partial = without_closed_boxes(reader.number(partial, name))
                shapes = [partial.shape, *[spec.shape for spec in own if spec]]
                if structure is not LEAF or not all(_fits(s, shape) for s in shapes):
                    raise TangentError(
                        f"{self._who} is for elementwise functions, but {name()} and its partial "
                        f"do not both broadcast to the result's shape {shape}. Use @gr.grad for "
                        "other functions."
                    )
            found += [partial] * len(own)
        return found


def _fits(shape: Shape, whole: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(n in (1, m) for n, m in pairs)


class Partials(Elementwise):
    """The derivative of one result. Its partials are known already, so it keeps no operands."""

    __slots__ = ("body", "row")
    op = Operation(ScalarBody.partials)  # which has no traits
    value, args = None, ()

    def __init__(self, body: Body, row: list[Any]) -> None:
        self.body, self.row = body, row

    def pull(self, g: Any, wanted: Wanted) -> Sequence[Any]:
        tangents = []
        for partial in self.row if wanted is self.body.wanted else self.factors(wanted):
            if partial is not None:
                partial = g * (partial if type(partial) is _DOUBLE else conjugate(partial))
            tangents.append(partial)
        return tangents

    def factors(self, wanted: Wanted) -> list[Any]:
        return [None if like is None else p for p, like in zip(self.row, wanted, strict=True)]

    def _can_hand_on(self, uniform: Plain, factor: Any) -> bool:
        return False  # a later sweep reads the row again

    def describe(self) -> str:
        return repr(self.body)


class SeveralPartials(Derivative):
    """The derivative of a tuple of results, which all have one shape."""

    __slots__ = ("body", "rows")
    is_elementwise = True

    def __init__(self, body: Body, partials: list[Any]) -> None:
        width, self.body = len(body.wanted), body
        self.rows = [
            Partials(body, partials[i : i + width]) for i in range(0, len(partials), width)
        ]

    def describe(self) -> str:
        return repr(self.body)

    def push(self, tangents: Sequence[Any]) -> Sequence[Any]:
        return [row.push(tangents)[0] for row in self.rows]

    def pull(self, g: Any, wanted: Wanted) -> Sequence[Any]:
        return self.pull_live(g, [True] * len(g), wanted)[0]

    def pull_live(self, g: Any, live: Any, wanted: Wanted) -> Pulled:
        used = [i for i, part in enumerate(g) if part is not None]
        pulled = [self.rows[i].pull_live(g[i], live[i], wanted)[0] for i in used]
        columns = [[t for t in column if t is not None] for column in zip(*pulled, strict=True)]
        masks = [live[i] for i in used]
        mask = True if any(m is True for m in masks) else functools.reduce(np.logical_or, masks)
        return [sum(c[1:], c[0]) if c else None for c in columns], [mask] * len(wanted)
