"""Text of tracked values, as the plain call would have made it."""

import functools
import re
import warnings
from typing import Any

import numpy as np

from gradrules.core.containers import flatten
from gradrules.core.levels import Box, Trace, concrete, is_tracked, live_traces
from gradrules.core.operands import is_inexact
from gradrules.core.values import Plain
from gradrules.errors import DerivativeWarning, user_place
from gradrules.overdubbing import subclasses
from gradrules.overdubbing.following import meet
from gradrules.overdubbing.promotion import twin_or_self
from gradrules.overdubbing.reading import handed
from gradrules.overdubbing.syntax import in_runtime

_NUMBER = re.compile(r"-?\d+\.(\d+)(?:[eE]([-+]?\d+))?")
texts: dict[Trace, list[Plain]] = {}  # the tracked values that were made text


@in_runtime
def shown(value: Any) -> Any:
    """What to format in place of a value."""
    if type(value) is str or not live_traces:
        return value
    meet((handed(value),))
    try:
        leaves, structure = flatten(value)
    except ValueError:  # it contains itself
        return value
    plain = list(map(_plain, leaves))
    return (
        value if all(a is b for a, b in zip(plain, leaves, strict=True)) else structure.build(plain)
    )


def _plain(leaf: Any) -> object:
    has_twin = subclasses.has_twin(leaf)
    data = subclasses.bare(leaf) if has_twin else twin_or_self(leaf)
    if not issubclass(type(data), Box):
        return data
    if is_tracked(data) and (trace := data._trace).closed is None:
        if trace not in texts:
            trace.at_end.append(functools.partial(texts.pop, trace, None))
        texts.setdefault(trace, []).append(np.real(concrete(data)).ravel().copy())
    if has_twin:
        return subclasses.like(leaf, np.array(data._shown()))
    return data._shown().item() if data._is_python else data._shown()


def _came_from_tracked(text: str) -> bool:
    values = np.concatenate([part for parts in list(texts.values()) for part in parts])
    for number in _NUMBER.finditer(text):
        last_digit = 10.0 ** min(int(number[2] or 0) - len(number[1]), 300)
        if np.any(np.abs(values - float(number[0])) <= 0.51 * last_digit):
            return True
    return False


def check_parsed(text: object) -> None:
    if texts and type(text) is str and _came_from_tracked(text):
        warnings.warn(
            "a number is read from text that was made from a tracked value. It has lost its "
            f"derivative. Pass the value itself, or round it with round().{user_place()}",
            DerivativeWarning,
            stacklevel=3,
        )


def check_key(table: dict[object, object], key: str) -> None:
    found = table.get(key)
    if (
        "." in key
        and is_inexact(found)
        and not is_tracked(twin_or_self(found))
        and _came_from_tracked(key)
    ):
        warnings.warn(
            "a plain result is looked up by the text of a tracked value. If this is a cache, the "
            f"derivative is lost. Clear it before each call.{user_place()}",
            DerivativeWarning,
            stacklevel=3,
        )
