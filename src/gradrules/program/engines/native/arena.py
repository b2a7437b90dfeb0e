"""One block of memory for the buffers that only kernels use."""

from collections import defaultdict

from gradrules.program.engines.native.emit import Kernel

ALIGNMENT = 64


def plan_arena(kernels: list[Kernel]) -> int:
    """Give each private buffer an offset, reusing the memory of dead ones. Returns the size."""
    last = {buffer: i for i, kernel in enumerate(kernels) for buffer, _ in kernel.operands}
    free: dict[int, list[int]] = defaultdict(list)
    size = 0
    for i, kernel in enumerate(kernels):
        dying = {}
        for buffer, _ in kernel.operands:
            if buffer.constant is not None or buffer.var is not None or buffer.exported:
                continue
            unit = ALIGNMENT if buffer.shape else 8
            room = -(-buffer.nbytes // unit) * unit if buffer.shape else 8
            if buffer.offset < 0:
                if free[room]:
                    buffer.offset = free[room].pop()
                else:
                    buffer.offset = -(-size // unit) * unit
                    size = buffer.offset + room
            if last[buffer] == i:
                dying[buffer] = room
        for buffer, room in dying.items():
            free[room].append(buffer.offset)
    return size
