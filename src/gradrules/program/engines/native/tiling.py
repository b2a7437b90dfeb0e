"""How a band runs: the size of its tiles, and its partial totals.

Tiles are dealt into *chunks*, which threads take whole. Each chunk has its own totals, and these
are added in order. Neither depends on the number of threads, and so nor does any bit of a result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from gradrules.program.engines.native.arena import ALIGNMENT, plan_arena, rounded_up
from gradrules.program.engines.native.bands import Band, Task, in_bands
from gradrules.program.engines.native.emit import Kernel
from gradrules.program.engines.native.graph import Buffer, Group
from gradrules.program.engines.native.layouts import BandLayout, OpenLayouts
from gradrules.program.engines.native.loops import START, Action, Element, Instruction, Nest
from gradrules.program.engines.native.ordering import LANES
from gradrules.program.engines.native.slices import Slicing

MAX_CHUNKS = 64  # as in pool.c
_TILE_BYTES = 24 << 10  # that one kernel touches, so that they stay in the first cache
_LONGEST_TILE = 1024
_SHORTEST_VECTOR = 64
_SHORTEST_PRODUCT = 32  # rows, over which reading the other factor is spread
_CACHE_BYTES = 96 << 10  # of a band that gains nothing from tiles
_OUTSIDE_CACHE = 2 << 20  # bytes of an array
_PRICE_OF_CHUNK = 8_000  # the least, beside which handing it to a thread costs little
_PRICE_OF_THREADS = 50_000
_FLOAT = np.dtype(float)
Part = tuple[list[Nest], int]  # a kernel, and the axis that is tiled


@dataclass(frozen=True, eq=False)
class Tiled:
    """A band, ready for `run_band` of pool.c."""

    kernels: list[Kernel]
    length: int
    tile: int
    chunks: int
    local_bytes: int  # for each thread


def kernels_of(runs: Iterable[list[Group]]) -> list[Iterator[Kernel | Tiled]]:
    """What to call for each run of groups that has no Python in it."""
    tasks = [list(map(Task, run)) for run in runs]
    units = [list(in_bands(run)) for run in tasks]
    bands = [unit for run in units for unit in run if isinstance(unit, Band)]
    open_layouts = OpenLayouts(itertools.chain.from_iterable(tasks) if bands else ())
    # All are planned first, since a band may change a layout for the kernels around it too.
    plans = {band: _Tiling(band, BandLayout(band, open_layouts)) for band in bands}

    def kernels(unit: Task | Band) -> Iterable[Kernel | Tiled]:
        return plans[unit].kernels() if isinstance(unit, Band) else [Kernel(unit.nests)]

    return [itertools.chain.from_iterable(map(kernels, run)) for run in units]


class _Tiling:
    def __init__(self, band: Band, arrays: BandLayout) -> None:
        self._band, self._length = band, band.length
        across, self._tile = False, self._tile_length(across=False)
        self._price = arrays.price(self._tile, across=False)
        if arrays.can_lie_across:
            tile = self._tile_length(across=True)
            price = arrays.price(tile, across=True)
            if price < 0.9 * self._price:
                across, self._tile = True, tile
            self._price = min(price, self._price)
        is_cheap = self._price < _PRICE_OF_THREADS
        if is_cheap and self._bytes(band.tasks) * self._length < _CACHE_BYTES:
            self._tile = self._length
        self._copies = arrays.apply(self._tile, across)

    def _bytes(self, tasks: list[Task]) -> float:
        """How many bytes these kernels touch for each index of the band's axis."""
        moving = {x for task in tasks for x in task.touches if x in self._band.uses}
        uses = {x: next(iter(self._band.uses[x]))[0] for x in moving}
        return sum(x.nbytes / use.length for x, use in uses.items() if type(use) is Slicing)

    def _tile_length(self, across: bool) -> int:
        """As long as fits the cache, but long enough for the vectors or the products along it."""
        widest = max(self._bytes([task]) for task in self._band.tasks)
        tile = min(_TILE_BYTES // max(widest, 1), _LONGEST_TILE)
        shortest = 1
        if any(task.is_product for task in self._band.tasks):
            shortest = _SHORTEST_PRODUCT
        if across or any(_runs_along(nest, axis) for nest, axis in self._band.nests()):
            shortest = _SHORTEST_VECTOR
        tile = int(max(tile, shortest))
        return min(tile if tile < 2 * LANES else tile - tile % (2 * LANES), self._length)

    def kernels(self) -> Iterator[Kernel | Tiled]:
        band = self._band
        parts = [([nest], 1) for nest in self._copies]
        parts += [(task.nests, axis) for task, axis in zip(band.tasks, band.axes, strict=True)]
        if self._tile == self._length:
            yield from (Kernel(nests) for nests, _ in parts)
            return
        totals = {
            access.buffer: statement.text
            for nest, axis in band.nests()
            for statement, access, is_written in nest.accesses()
            if is_written and not access.strides[axis]
        }
        chunks = self._chunks(sum(math.prod(total.shape) for total in totals))
        parts = list(_with_prefetches(parts, self._tile))
        partials = {total: _partial(total, chunks) for total in totals}
        kernels = [
            Kernel([_in_tiles(n, axis, self._tile, partials) for n in nests])
            for nests, axis in parts
        ]
        size = plan_arena([[x for x, _ in kernel.operands if x.is_local] for kernel in kernels])
        if totals:
            yield Kernel([_starting(name, partials[total]) for total, name in totals.items()])
        yield Tiled(kernels, self._length, self._tile, chunks, rounded_up(size, ALIGNMENT))
        if totals:
            yield Kernel([_ending(name, partials[total], total) for total, name in totals.items()])

    def _chunks(self, totals: int) -> int:
        """How many there are to be, if each needs so many elements for its totals."""
        if self._price < _PRICE_OF_THREADS:
            return 1
        most = min(self._price / max(_PRICE_OF_CHUNK, 20 * totals), MAX_CHUNKS)
        return min(2 ** max(int(math.log2(most)), 1), -(-self._length // self._tile))


def _runs_along(nest: Nest, axis: int) -> bool:
    """Whether a nest has other axes, and yet most of its contiguous accesses go along this one."""
    strides = [access.strides for _, access, _ in nest.accesses()]
    along, contiguous = sum(each[axis] == 1 for each in strides), sum(1 in each for each in strides)
    return 2 * along > contiguous and nest.size > nest.lengths[axis]


def _with_prefetches(parts: list[Part], tile: int) -> Iterator[Part]:
    """The first kernel to touch a large array asks for its next tile.

    The processor would not, as its own prefetching stops while the other kernels run.
    """
    seen: set[Buffer] = set()

    def asking(nest: Nest, axis: int) -> Nest:
        wanted = {
            Instruction(Action.PREFETCH, x.buffer.dtype, str(tile * x.strides[axis]), (), (x,)): 0
            for s, x, _ in nest.accesses()
            if s.action in (Action.LOAD, Action.STORE) and x.strides[axis] > 0
            if x.buffer.nbytes > _OUTSIDE_CACHE and x.buffer not in seen
        }
        return nest._replace(statements=(*nest.statements, *wanted))

    for nests, axis in parts:
        yield [asking(nest, axis) for nest in nests], axis
        seen.update(access.buffer for nest in nests for _, access, _ in nest.accesses())


def _partial(total: Buffer, chunks: int) -> Buffer:
    """A row for each chunk, in cache lines of its own."""
    dtype = _FLOAT if total.dtype.kind == "f" and total.shape == () else total.dtype
    line = ALIGNMENT // dtype.itemsize
    return Buffer((chunks, rounded_up(math.prod(total.shape), line)), dtype)


def _in_tiles(nest: Nest, axis: int, tile: int, partials: dict[Buffer, Buffer]) -> Nest:
    """For one tile, with its totals added to the chunk's. `lines_of` defines the variables."""

    def moved(access: Element) -> Element:
        if (partial := partials.get(access.buffer)) is not None:
            return access._replace(buffer=partial, drift=("chunk", partial.shape[1]))
        variable = "near" if access.buffer.is_local else "first"
        return access._replace(drift=(variable, access.strides[axis]))

    statements = [
        s._replace(updates=True) if s.writes and s.accesses[-1].buffer in partials else s
        for s in nest.statements
    ]
    return Nest(nest.starts, nest.lengths, tuple(statements), (axis, tile)).with_accesses(moved)


def _starting(name: str, partial: Buffer) -> Nest:
    start = Instruction(Action.COMPUTE, partial.dtype, START[name])
    store = Instruction(Action.STORE, partial.dtype, "", (0,), (Element(partial, 0, (1,)),))
    return Nest((0,), (math.prod(partial.shape),), (start, store))


def _ending(name: str, partial: Buffer, total: Buffer) -> Nest:
    load = Instruction(
        Action.LOAD, partial.dtype, "", (), (Element(partial, 0, (partial.shape[1], 1)),)
    )
    gather = Instruction(Action.REDUCE, partial.dtype, name, (0,), (Element(total, 0, (0, 1)),))
    return Nest((0, 0), (partial.shape[0], math.prod(total.shape)), (load, gather))
