"""Whether the ties of forward mode move, from the tangents at hand.

A dual cannot look back, as a tape does. So a value that comes from a kink carries more tangents
than its true one, each in a *lane*.
"""

from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from gradrules.core.levels import Box, concrete
from gradrules.core.operands import dtype_of
from gradrules.core.telling import for_check, suspects
from gradrules.core.values import Array, Operand, Plain
from gradrules.traces.batch import Batch
from gradrules.traces.kinks import hand_down
from gradrules.traces.ties import Tie, Topic

# The tangent by the slopes of `off_zero`. It lasts as long as the value `may_be_zero`.
BESIDE_ZERO: Final[Any] = object()
# What the tangent gains if ties are shared in another way. See `Kinked.shared`.
UNEVEN: Final[Any] = object()
# Any other lane has the derivative in the value at a `Corner`, given by its topic and `always`.
Lane = tuple[Topic, bool]


def moving_elements(
    tie: Tie, sides: Sequence[Array | None], seeds: Sequence[Array | None], sizes: list[Array]
) -> Plain:
    """Where a gap moves, in any member of a batch. The scale of the seeds makes no difference."""
    fastest: Operand = 0.0  # the largest move of an input, in units of its size
    longest: Operand = 0.0
    largest: Operand = 0.0  # the size of the largest input that moves
    with np.errstate(all="ignore"):
        for seed, size in zip(seeds, sizes, strict=True):
            if seed is not None and size.size:
                step = np.abs(_stripped(for_check, seed))
                fastest = np.maximum(fastest, np.max(step / size))
                longest = np.maximum(longest, np.max(step))
                largest = np.maximum(largest, np.max(np.where(step > 0, size, 0)))
        a, b = (0 if side is None else _stripped(for_check, side) for side in sides)
        speed = np.abs(a - b)
        moves = (speed >= tie.needed * fastest) & (speed > tie.noise * (longest / largest))
        moves = moves & (tie.needed < np.inf)
    while isinstance(moves, Box) and type(moves._trace) is Batch:
        moves = np.any(moves._node, axis=0)
    suspects(np.any(moves))
    return np.asarray(concrete(moves))


def _stripped(strip: Callable[[Array], Array], tangent: Array) -> Any:
    if isinstance(tangent, Box) and type(tangent._trace) is Batch:
        return tangent._trace.member(_stripped(strip, tangent._node))
    if isinstance(tangent, Box) and tangent._trace.differentiates:
        return _stripped(strip, tangent._open())
    return strip(tangent)


def _stack(strip: Callable[[Array], Array], tangent: Array) -> Any:
    """All members of a tangent, stripped."""
    tangent = _stripped(strip, tangent)
    while isinstance(tangent, Box) and type(tangent._trace) is Batch:
        tangent = tangent._node
    return tangent


def shows_kink(
    topic: Topic, always: bool, slope: Array, value: Array, tangent: Array | None
) -> bool:
    """Whether a result depends on a kink, given its `slope` in the value there."""
    sizes = np.abs(_stack(concrete, slope))
    if always:
        return bool(np.isnan(sizes).any())
    parts = [value, tangent] if tangent is not None else [value]
    largest = max(float(np.nanmax(np.abs(_stack(concrete, part)), initial=0)) for part in parts)
    noise = float(np.finfo(dtype_of(slope)).eps) ** 0.65 * (largest or 1.0)
    if np.any(sizes > noise):
        return True
    hand_down(topic, slope, np.True_, noise)
    return False
