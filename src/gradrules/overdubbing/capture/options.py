"""Strings and members of enums that vary. A region holds the number of one among its options."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from gradrules.overdubbing.capture import walks
from gradrules.overdubbing.capture.state import Capture, OneOf
from gradrules.program.regions.tracer import NeedsConstant

_MOST_CASES = 4096


def _found_in(value: object) -> Iterator[OneOf]:
    if type(value) is OneOf:
        yield value
    for part in value if type(value) is tuple else ():
        yield from _found_in(part)


def has_options(*values: object) -> bool:
    return any(_found_in(values))


def for_each_case(capture: Capture, function: Callable[..., Any], *args: object) -> Any:
    """`function(*args)`, from a table of its results. It must have no side effect."""
    varying = list(dict.fromkeys(_found_in(args)))
    if math.prod(len(each.options) for each in varying) > _MOST_CASES:
        raise NeedsConstant("it computes with a string that may be any of very many")

    def given(value: Any, case: dict[OneOf, object]) -> Any:
        if type(value) is tuple:
            return tuple(given(part, case) for part in value)
        return case[value] if type(value) is OneOf else value

    cases = itertools.product(*[each.options for each in varying])
    results = [function(*given(args, dict(zip(varying, case, strict=True)))) for case in cases]
    index: Any = 0
    for each in varying:
        index = index * len(each.options) + capture.scalar(each.index)
    return walks.item_of(capture, tuple(results), index)
