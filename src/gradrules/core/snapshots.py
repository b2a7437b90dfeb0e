"""Keeping arrays as they were. Users reuse buffers, and a lock misses views made earlier."""

import functools
import weakref
from typing import Any

import numpy as np

from gradrules.core.levels import Box
from gradrules.core.values import Plain

SMALL_BYTES = 2048
# A large array that a loop uses again and again is stored once, for as long as it is unchanged.
_large: dict[object, weakref.ref[Plain]] = {}


def snapshot(value: object) -> Any:
    """A read-only copy of an array, boxed or not. Anything else is returned as it is."""
    if type(value) is not np.ndarray:
        return value._snapshot() if isinstance(value, Box) else value
    if value.nbytes <= SMALL_BYTES:
        return _frozen_copy(value)
    if 0 in value.strides and (compact := unrepeated(value)).size < value.size:
        return np.broadcast_to(snapshot(compact), value.shape)
    known = _large.get(key := _key(value))
    earlier = None if known is None else known()
    if earlier is not None and (earlier is value or identical(earlier, value)):
        return earlier
    copy = _frozen_copy(value)
    for name in (key, _key(copy)):
        # Called with the reference, which serves as the default. A lost entry costs only a copy.
        _large[name] = weakref.ref(copy, functools.partial(_large.pop, name))
    return copy


def _key(array: Plain) -> Any:
    return id(array if array.base is None else array.base), array.shape, array.strides


def _frozen_copy(array: Any) -> Any:
    copy = array.copy("K")
    copy.setflags(False)
    return copy


def unrepeated(array: Plain) -> Plain:
    """A broadcast array with its repeated axes cut to length 1."""
    return array[(*[slice(None) if stride else slice(1) for stride in array.strides], ...)]


def identical(a: Plain, b: Plain) -> bool:
    """Whether two plain arrays hold the same bits, so that NaN equals NaN and 0 is not -0."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.nbytes <= SMALL_BYTES or a.itemsize not in (1, 2, 4, 8) or a.dtype.hasobject:
        return bool(a.tobytes() == b.tobytes())
    bits = f"u{a.itemsize}"
    return bool((a.view(bits) == b.view(bits)).all())


def own_copy(leaf: Any) -> Any:
    """A copy of an array, boxed or not; anything else as it is."""
    return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf
