"""How a band runs: the layout of its arrays, the size of its tiles, and its partial totals.

Tiles are dealt into *chunks*, which threads take whole. Each chunk has its own totals, and these
are added in order. Neither depends on the number of threads, and so nor does any bit of a result.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from gradrules.core.values import Shape
from gradrules.program.engines.native.arena import ALIGNMENT, plan_arena
from gradrules.program.engines.native.bands import Band, Task, in_bands
from gradrules.program.engines.native.emit import Kernel
from gradrules.program.engines.native.graph import Buffer, Group, contiguous_strides
from gradrules.program.engines.native.loops import START, Action, Element, Instruction, Nest
from gradrules.program.engines.native.ordering import LANES, price
from gradrules.program.engines.native.slices import Slicing, layout

MAX_CHUNKS = 64  # as in pool.c
_TILE_BYTES = 24 << 10  # that one kernel touches, so that they stay in the first cache
_LONGEST_TILE = 1024
_SHORTEST_VECTOR = 64
_SHORTEST_PRODUCT = 32  # rows, over which reading the other factor is spread
_CACHE_BYTES = 96 << 10  # of a band that gains nothing from tiles
_OUTSIDE_CACHE = 2 << 20  # bytes of an array
_PRICE_OF_CHUNK = 8_000  # the least, beside which handing it to a thread costs little
_PRICE_OF_THREADS = 50_000
_MIN_REUSE = 3  # reads of each element, from which it pays to copy an array into another layout
_FLOAT, _INT = np.dtype(float), np.dtype(np.int64)
Part = tuple[list[Nest], int]  # a kernel, and the axis that is tiled
Move = tuple[Buffer, Slicing]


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
    users: dict[Buffer, list[Task]] = defaultdict(list)
    for task in itertools.chain.from_iterable(tasks) if bands else ():
        for buffer in task.reads:
            if isinstance(buffer, Buffer) and buffer.is_private:
                users[buffer].append(task)
    # All are planned first, since a band may change a layout for the kernels around it too.
    constant_across = functools.cache(_constant_across)  # one copy serves all bands
    # Each step of a long trace may read the same array, and so ask the same question.
    is_open = functools.cache(lambda move: _is_open(move, users[move[0]]))
    plans = {band: _Tiling(band, users, is_open, constant_across) for band in bands}

    def kernels(unit: Task | Band) -> Iterable[Kernel | Tiled]:
        return plans[unit].kernels() if isinstance(unit, Band) else [Kernel(unit.nests)]

    return [itertools.chain.from_iterable(map(kernels, run)) for run in units]


class _Tiling:
    def __init__(
        self,
        band: Band,
        users: dict[Buffer, list[Task]],
        is_open: Callable[[Move], bool],
        constant_across: Callable[[Move], Buffer],
    ) -> None:
        """`users` has the arrays whose layout is still open, each with all kernels that use it."""
        self._band, self._length = band, band.length
        self._slicings: dict[Buffer, Slicing] = {}
        for buffer, (use, *others) in band.uses.items():
            if not others and type(use[0]) is Slicing and use[1] == 0:
                self._slicings[buffer] = use[0]
        inside = set(band.tasks)
        own = {x: users.pop(x) for x, s in self._slicings.items() if x in users and is_open((x, s))}
        self._locals = [buffer for buffer, tasks in own.items() if inside.issuperset(tasks)]
        self._copied = [x for x in self._worth_a_copy() if x not in own]
        self._copies: list[Nest] = []
        prices = [self._price_with([]), self._price_with([*own, *self._copied])]
        self._across, self._price = prices[1] < 0.9 * prices[0], min(prices)
        self._tile = self._tile_length(self._across)
        if (
            self._price < _PRICE_OF_THREADS
            and self._bytes(band.tasks) * self._length < _CACHE_BYTES
        ):
            self._tile = self._length
        for buffer, tasks in own.items():
            if self._across or (buffer in self._locals and self._tile < self._length):
                self._move(buffer, tasks, buffer in self._locals)
            else:
                users[buffer] = tasks
        for buffer in self._copied if self._across else ():
            users.pop(buffer, None)
            if buffer.constant is None:
                self._copy(buffer)
            else:
                slicing = self._slicings[buffer]
                units = layout(slicing, slicing.length, True)[0]
                _lay_anew(band.tasks, (buffer, slicing), constant_across((buffer, slicing)), units)

    def _worth_a_copy(self) -> Iterator[Buffer]:
        reads: Counter[Buffer] = Counter()
        for nest, _ in self._band.nests():
            for _, access, _ in nest.accesses():
                reads[access.buffer] += nest.size
        for x, slicing in self._slicings.items():
            if x not in self._band.writes and slicing.inner > 1:
                if x.constant is not None or reads[x] >= _MIN_REUSE * math.prod(x.shape):
                    yield x

    def _price_with(self, across: list[Buffer]) -> float:
        """Of the band, if these arrays were laid out across their slices."""
        tile = self._tile_length(bool(across))
        layouts = {
            x: (self._slicings[x], x, layout(self._slicings[x], tile, True)[0]) for x in across
        }
        return sum(
            price(_relaid(nest._replace(tile=(axis, tile)), layouts))
            for nest, axis in self._band.nests()
        )

    def _bytes(self, tasks: list[Task]) -> float:
        """Those that they touch for each index of the band's axis."""
        moving = {x for task in tasks for x in task.reads if x in self._band.uses}
        uses = {x: next(iter(self._band.uses[x]))[0] for x in moving}
        return sum(x.nbytes / use.length for x, use in uses.items() if type(use) is Slicing)

    def _tile_length(self, across: bool) -> int:
        nests = list(self._band.nests())
        widest = max(self._bytes([task]) for task in self._band.tasks)
        tile = min(_TILE_BYTES // max(widest, 1), _LONGEST_TILE)
        shortest = 1
        if any(task.is_product for task in self._band.tasks):
            shortest = _SHORTEST_PRODUCT
        if across or any(
            2 * sum(a.strides[axis] == 1 for _, a, _ in nest.accesses())
            > sum(1 in a.strides for _, a, _ in nest.accesses())
            and nest.size > nest.lengths[axis]
            for nest, axis in nests
        ):
            shortest = _SHORTEST_VECTOR
        tile = int(max(tile, shortest))
        return min(tile if tile < 2 * LANES else tile - tile % (2 * LANES), self._length)

    def _move(self, buffer: Buffer, tasks: list[Task], is_local: bool) -> tuple[Buffer, Shape]:
        """Give an array another layout for these kernels. A local one holds only a tile."""
        slicing = self._slicings[buffer]
        is_local = is_local and self._tile < self._length
        units, size = layout(slicing, self._tile if is_local else slicing.length, self._across)
        # Bytes among doubles would make the compiler's vectors eight times as long.
        new = Buffer((size,), _INT if is_local and buffer.dtype == bool else buffer.dtype)
        new.is_local = is_local
        _lay_anew(tasks, (buffer, slicing), new, units)
        return new, units

    def _copy(self, buffer: Buffer) -> None:
        slicing = self._slicings[buffer]
        new, units = self._move(buffer, self._band.tasks, True)
        load = Instruction(
            Action.LOAD, buffer.dtype, "", (), (Element(buffer, 0, contiguous_strides(slicing)),)
        )
        store = Instruction(Action.STORE, new.dtype, "", (0,), (Element(new, 0, units),))
        self._copies.append(Nest((0, 0, 0), tuple(slicing), (load, store)))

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
        yield Tiled(kernels, self._length, self._tile, chunks, -(-size // ALIGNMENT) * ALIGNMENT)
        if totals:
            yield Kernel([_ending(name, partials[total], total) for total, name in totals.items()])

    def _chunks(self, totals: int) -> int:
        if self._price < _PRICE_OF_THREADS:
            return 1
        most = min(self._price / max(_PRICE_OF_CHUNK, 20 * totals), MAX_CHUNKS)
        return min(2 ** max(int(math.log2(most)), 1), -(-self._length // self._tile))


def _constant_across(move: Move) -> Buffer:
    old, slicing = move
    assert old.constant is not None
    units, size = layout(slicing, slicing.length, True)
    new = Buffer((size,), old.dtype)
    new.constant, strides = np.zeros(size, old.dtype), [n * old.dtype.itemsize for n in units]
    np.ndarray(slicing, old.dtype, new.constant, 0, strides)[...] = old.constant.reshape(slicing)
    return new


def _is_open(move: Move, tasks: list[Task]) -> bool:
    """Whether every access to an array can be told in the indices of its slicing."""
    buffer, slicing = move
    return all(
        statement.action is not Action.ADDRESS and slicing.split(nest, access)
        for task in tasks
        for nest in task.nests
        for statement, access, _ in nest.accesses()
        if access.buffer is buffer
    )


def _relaid(nest: Nest, layouts: dict[Buffer, tuple[Slicing, Buffer, Shape]]) -> Nest:
    """`layouts` has for some arrays their slicing, their new memory and its strides."""

    def moved(access: Element) -> Element:
        found = layouts.get(access.buffer)
        return access if found is None else found[0].relaid(nest, access, *found[1:])

    return nest.with_accesses(moved)


def _lay_anew(tasks: list[Task], move: Move, new: Buffer, units: Shape) -> None:
    old, slicing = move
    for task in tasks:
        if old in task.reads:
            task.nests = [_relaid(nest, {old: (slicing, new, units)}) for nest in task.nests]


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
    return Buffer((chunks, -(-math.prod(total.shape) // line) * line), dtype)


def _in_tiles(nest: Nest, axis: int, tile: int, partials: dict[Buffer, Buffer]) -> Nest:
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
