"""Text of tracked values, as the plain call would have made it."""

import functools
import re
import warnings
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from gradrules.callstack import outside_frame, user_place
from gradrules.core.containers import flatten
from gradrules.core.levels import Box, Trace, concrete, is_tracked, live_traces
from gradrules.core.operands import is_inexact
from gradrules.core.values import Plain
from gradrules.errors import DerivativeWarning
from gradrules.overdubbing import subclasses
from gradrules.overdubbing.following import meet
from gradrules.overdubbing.promotion import twin_or_self
from gradrules.overdubbing.reading import handed
from gradrules.overdubbing.syntax import in_runtime

T = TypeVar("T")
_NUMBER = re.compile(r"\d+(?:\.(\d+)|(?=[eE][-+]\d))(?:[eE]([-+]?\d+))?")
_DIGEST = re.compile(r"[0-9a-f]{8}")


@dataclass
class TextRecord:
    """What one trace knows of the text that was made from its values."""

    values: list[Plain] = field(default_factory=list)
    is_digested: bool = False  # some of it was hashed, so a key may stand for it unrecognisably
    stored: set[tuple[int, object]] = field(default_factory=set)  # dicts' ids, and keys set since


texts: dict[Trace, TextRecord] = {}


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
        sizes = np.abs(np.real(concrete(data))).ravel()  # a minus may be a subtraction
        texts.setdefault(trace, TextRecord()).values.append(sizes)
    if has_twin:
        return subclasses.like(leaf, np.array(data._shown()))
    return data._shown().item() if data._is_python else data._shown()


def _came_from_tracked(text: str) -> bool:
    values = np.concatenate([part for record in list(texts.values()) for part in record.values])
    for number in _NUMBER.finditer(text):
        last_digit = 10.0 ** min(int(number[2] or 0) - len(number[1] or ""), 300)
        if np.any(np.abs(values - float(number[0])) <= 0.51 * last_digit):
            return True
    return False


def _is_literal(value: object) -> bool:
    """Whether the running function has this very object in its source, so no call has made it."""
    constants = outside_frame().f_code.co_consts
    return any(value is x for each in constants for x in (each, *_parts(each)))


@in_runtime
def check_parsed(text: T) -> T:
    if texts and isinstance(text, str) and _came_from_tracked(text) and not _is_literal(text):
        warnings.warn(
            "a number is read from text that was made from a tracked value. It has lost its "
            f"derivative. Pass the value itself, or round it with round().{user_place()}",
            DerivativeWarning,
            stacklevel=3,
        )
    return text


def _parts(key: object) -> tuple[object, ...]:
    return key if type(key) is tuple else (key,)


def note_digest(value: object) -> None:
    """Hear that a value is hashed, or encoded as it must be for `hashlib`."""
    if any(type(part) is str and _came_from_tracked(part) for part in _parts(value)):
        for record in list(texts.values()):
            record.is_digested = True


def _may_stand_for_text(part: object) -> bool:
    if type(part) is str and _NUMBER.search(part) and _came_from_tracked(part):
        return True
    if type(part) in (str, int, bytes) and any(r.is_digested for r in list(texts.values())):
        return _DIGEST.search(part.hex() if type(part) is bytes else str(part)) is not None
    return False


def note_stored(table: object, key: object) -> None:
    """Hear that an item is set. It cannot be a result that an earlier call left in a cache."""
    if any(map(_may_stand_for_text, _parts(key))):
        for record in list(texts.values()):
            record.stored.add((id(table), key))


def _is_plain_result(value: object) -> bool:
    try:
        leaves = list(map(twin_or_self, flatten(value)[0]))
    except ValueError:  # it contains itself
        return False
    return any(map(is_inexact, leaves)) and not any(map(is_tracked, leaves))


def check_key(table: dict[object, object], key: object) -> None:
    if (
        any(_may_stand_for_text(part) and not _is_literal(part) for part in _parts(key))
        and not any((id(table), key) in record.stored for record in list(texts.values()))
        and _is_plain_result(dict.get(table, key))
    ):
        warnings.warn(
            "a plain result is looked up by the text of a tracked value. If this is a cache, the "
            f"derivative is lost. Clear it before each call.{user_place()}",
            DerivativeWarning,
            stacklevel=3,
        )
