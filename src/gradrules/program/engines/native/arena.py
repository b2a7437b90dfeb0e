"""One block of memory for the buffers that only kernels use."""

from collections import defaultdict
from collections.abc import Sequence

from gradrules.program.engines.native.graph import Buffer

ALIGNMENT = 64


def rounded_up(n: int, unit: int) -> int:
    return -(-n // unit) * unit


def plan_arena(kernels: Sequence[Sequence[Buffer]]) -> int:
    """Give each buffer an offset, reusing the memory of dead ones. Returns the size.

    It is given the buffers that each kernel uses.
    """
    last = {buffer: i for i, buffers in enumerate(kernels) for buffer in buffers}
    free: dict[int, list[int]] = defaultdict(list)
    size = 0
    for i, buffers in enumerate(kernels):
        dying = {}
        for buffer in buffers:
            unit = ALIGNMENT if buffer.shape else 8
            room = rounded_up(buffer.nbytes, unit)
            if buffer.offset < 0:
                if free[room]:
                    buffer.offset = free[room].pop()
                else:
                    buffer.offset = rounded_up(size, unit)
                    size = buffer.offset + room
            if last[buffer] == i:
                dying[buffer] = room
        for buffer, room in dying.items():
            free[room].append(buffer.offset)
    return size
