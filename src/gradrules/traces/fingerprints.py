"""Telling whether two runs of a function computed their results in the same way.

While a fingerprint is taken, each new box gets an *origin*: a hash of its operation, of its
constant operands and of its other operands' origins. So the origin of a result covers all that led
to it, and nothing else, such as what was computed for a log. It is the same in every mode and in
every process, and takes no memory beyond the boxes.
"""

from __future__ import annotations

import functools
import sys
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gradrules.core.containers import flatten
from gradrules.core.levels import Box, Trace
from gradrules.core.operands import is_number
from gradrules.core.operation import NO_KEYWORDS, Operation
from gradrules.core.snapshots import unrepeated
from gradrules.core.values import Index, Plain
from gradrules.errors import name_of
from gradrules.traces.batch import Batch
from gradrules.tracked import TrackedArray, TrackedScalar

if TYPE_CHECKING:
    from gradrules.custom.rule import Rule

_WATCHED = ("process", "shortcut", "lift", "write")
_BLOCK = 4096
_WEIGHTS = np.cos(np.arange(_BLOCK) ** 1.5)
_KEEPS_20_BITS = 2.0**33 + 1


class Fingerprint:
    """Stands in for some methods of one trace for a while, so other runs pay nothing for it."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def __enter__(self) -> Self:
        trace = self.trace
        self._process, self._shortcut = trace.process, trace.shortcut
        self._lift, self._write = trace.lift, trace.write
        for name in _WATCHED:
            setattr(trace, name, getattr(self, name))
        trace.fingerprints += (self,)
        return self

    def __exit__(self, *_: object) -> None:
        trace = self.trace
        trace.fingerprints = trace.fingerprints[:-1]
        for name in _WATCHED:
            if trace.fingerprints:
                setattr(trace, name, getattr(trace.fingerprints[-1], name))
            else:
                delattr(trace, name)

    def process(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        origin = self._of_call(op, args, kwargs)
        result = self._process(op, args, kwargs)
        if result is not args[0]:
            self.made(result, origin)
        return result

    def shortcut(self, op: Operation, args: Sequence[Any]) -> object:
        if (result := self._shortcut(op, args)) is not None:
            self.made(result, self._of_call(op, args, NO_KEYWORDS))
        return result

    def lift(self, value: object) -> object:
        """What an array to fill holds at first is left out: in a work array it is litter."""
        self.made(result := self._lift(value), 0)
        return result

    def write(self, root: Box, index: Index, value: object, add: bool) -> None:
        is_whole = index is Ellipsis and not add and self.trace.owns(value)  # as in `total += x`
        origin = self.of(value if is_whole else (root, index, value, add))
        self._write(root, index, value, add)
        self.made(root, origin)

    def ruled(
        self, result: object, args: Sequence[Any], kwargs: dict[str, Any], rules: Sequence[Rule]
    ) -> None:
        """Hear of a call that went to a user's rule. A number in a container may be a counter."""
        given = [*args, *kwargs.values()]
        inside = [x for x in flatten(given)[0] if isinstance(x, (Box, np.ndarray))]
        self.made(result, self.of([*inside, *[x for x in given if isinstance(x, (int, float))]]))

    def made(self, result: Any, origin: int) -> None:
        """Give an origin to a box, or to each of a container."""
        kind = type(result)
        if kind is TrackedScalar or kind is TrackedArray:
            if result._trace is not self.trace:
                return
            if len(self.trace.fingerprints) > 1 and hasattr(result, "_origins"):
                result._origins = {**result._origins, self: origin}
            else:
                result._origins = {self: origin}
        elif not is_number(result):
            for i, leaf in enumerate(flatten(result)[0]):
                if isinstance(leaf, Box):
                    self.made(leaf, hash((origin, i)))

    def of(self, value: Any) -> int:
        """The origin of a box, or a hash of a constant."""
        kind = type(value)
        if (kind is TrackedScalar or kind is TrackedArray) and value._trace is self.trace:
            try:
                origin: int = value._origins[self]
            except (AttributeError, KeyError):
                origin = self._unseen(value)
            if kind is TrackedArray and value._view is not None:  # it shows its root's writes
                return hash((origin, self.of(value._view.root)))
            return origin
        if kind is float or kind is np.float64:
            return _of_float(float(value))
        if kind is int:
            return hash(7 * value)
        if kind is tuple or kind is list:
            return hash(tuple(map(self.of, value)))
        if kind is slice:
            return self.of((value.start, value.stop, value.step))
        return self.constant(known(value))

    def constant(self, value: Any) -> int:
        if isinstance(value, (np.ndarray, np.generic, int, float, complex)):
            return _of_array(np.asarray(value))
        if isinstance(value, (str, type, np.dtype)):
            return zlib.crc32(str(value).encode())
        if hasattr(type(value), "tocoo"):
            matrix = value.tocoo()
            return self.of((matrix.data, matrix.row, matrix.col))
        return 0

    def earlier(self, root: Box) -> int:
        """The origin of a box from before the run, which is no view."""
        return 0

    def _unseen(self, value: Any) -> int:
        if (view := getattr(value, "_view", None)) is None:
            return self.earlier(value)
        parent = getattr(view.parent, "_origins", {}).get(self, 0)
        return hash((parent, self._of_call(view.op, view.args, view.kwargs)))

    def _of_call(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
        if op.function is np.add:  # the order of a sum's terms does not count
            return sum(map(self.of, args)) % sys.hash_info.modulus
        options = () if kwargs is NO_KEYWORDS else kwargs.values()
        return hash((_name(op), *map(self.of, args), *map(self.of, options)))


def known(value: Any) -> Any:
    """The plain value, or None for a member of a batch, which has none."""
    while isinstance(value, Box):
        value = None if type(value._trace) is Batch else value._value
    return value


@functools.lru_cache(maxsize=1024)
def _name(op: Operation) -> int:
    return zlib.crc32(name_of(op.function).encode())


def _of_float(number: float) -> int:
    """Rounded, since a constant may come from a solver that does not repeat its last digits."""
    scaled = number * _KEEPS_20_BITS
    rounded = scaled - (scaled - number)
    # Python gives -1 and -2 one hash, and each NaN its own.
    return hash(7 * rounded) if rounded == rounded else (number > 0) - 3 * (number < 0)


def _of_array(array: Plain) -> int:
    kind = array.dtype.kind
    if kind not in "biufc":
        return 0
    if not array.shape and kind != "c":
        return _of_float(float(array)) if kind == "f" else hash(7 * int(array))
    flat = (unrepeated(array) if 0 in array.strides else array).ravel("K")
    if kind in "fc":
        total = _projected(flat.view(flat.real.dtype) if kind == "c" else flat)
        if total - total == 0:
            return hash((_of_float(total), array.shape))
        flat = flat.astype(complex) if flat.dtype.char in "gG" else flat  # it has padding
    return hash((zlib.crc32(np.ascontiguousarray(flat).data), array.shape))


def _projected(flat: Plain) -> float:
    """A sum with weights that follow no pattern. BLAS takes it at the speed of memory."""
    if flat.size <= _BLOCK:
        return float(np.vdot(flat, _WEIGHTS[: flat.size]))
    cut = flat.size - flat.size % _BLOCK
    with np.errstate(all="ignore"):
        blocks = flat[:cut].reshape(-1, _BLOCK) @ _WEIGHTS
    return _projected(blocks) / 3 + _projected(flat[cut:])
