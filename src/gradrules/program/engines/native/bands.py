"""Finding *bands*: kernels that share a long axis, along which each index needs only its own.

A band runs tile by tile, each tile through all its kernels. So what they pass on stays in the
cache, a matrix that two of them read is fetched once, and tiles can go to different threads.
"""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native.graph import Buffer, Group
from gradrules.program.engines.native.loops import Action, Element, Nest
from gradrules.program.engines.native.nests import nests_of
from gradrules.program.engines.native.slices import Slicing, sliced_by

_MIN_SIZE = 512  # elements of a kernel that starts a band
_MIN_LENGTH = 16
_LOOK_AHEAD = 24  # kernels in a row that do not join
_MAX_KERNELS = 200
_THICK = 1 << 15  # elements of a slice
_SHORTEST_STRIP = 64  # elements, where the tiles cut across rows
_ORDER = object()  # guards and calls all write it, and so keep their order

# How a kernel uses a buffer. For a sliced one, the slicing and shift. Else something unequal to
# any other use, so that it shares no written buffer with the rest of a band.
Use = tuple[Slicing, int] | tuple[object, Element]


class Task:
    """A kernel that is not yet C."""

    def __init__(self, group: Group) -> None:
        self.group, self.shape, self.nests = group, group.shape, nests_of(group)
        self.size = sum(nest.size for nest in self.nests)
        self.is_product = self.nests[0].is_product
        self._uses: dict[int, dict[Buffer, set[Use]]] = {}

    @functools.cached_property
    def touches(self) -> set[object]:
        """The buffers that it reads or writes, and the groups of the guards that it relies on."""
        guards = [x for node in self.group.nodes for x in node.reads if isinstance(x, g.GuardNode)]
        buffers = {access.buffer for nest in self.nests for _, access, _ in nest.accesses()}
        return buffers | {guard.group for guard in guards}

    @functools.cached_property
    def writes(self) -> set[object]:
        """Buffers. A guard or a call also writes its own group, so that its users follow it."""
        found = {x.buffer for nest in self.nests for _, x, written in nest.accesses() if written}
        is_ordered = any(isinstance(node, (g.GuardNode, g.CallNode)) for node in self.group.nodes)
        return found | {self.group, _ORDER} if is_ordered else found

    def axes_near(self, length: int) -> list[int]:
        if not self.shape or self.nests[0].is_ordered:
            return []
        return [axis for axis, n in enumerate(self.shape) if abs(n - length) <= length // 32]

    def uses(self, axis: int) -> dict[Buffer, set[Use]]:
        if axis in self._uses:
            return self._uses[axis]
        found = self._uses[axis] = {}
        for nest in self.nests:
            for statement, access, _ in nest.accesses():
                is_sliced = statement.action is not Action.ADDRESS
                use = is_sliced and sliced_by(nest, access, axis, self.shape[axis])
                found.setdefault(access.buffer, set()).add(use or (self.group, access))
        return found


class _Tasks:
    """Kernels, and all that they touch and write."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.touches: set[object] = set()
        self.writes: set[object] = set()

    def add(self, task: Task) -> None:
        self.tasks.append(task)
        self.touches |= task.touches
        self.writes |= task.writes

    def precedes(self, task: Task) -> bool:
        """Whether a later kernel must stay after these."""
        if not (self.writes.isdisjoint(task.touches) and self.writes.isdisjoint(task.writes)):
            return True
        return not self.touches.isdisjoint(task.writes)


class Band(_Tasks):
    def __init__(self) -> None:
        super().__init__()
        self.axes: list[int] = []  # of each task
        self.uses: dict[Buffer, set[Use]] = {}

    @property
    def length(self) -> int:
        return max(task.shape[axis] for task, axis in zip(self.tasks, self.axes, strict=True))

    def takes(self, task: Task, length: int) -> bool:
        """Add a kernel, if all who use a written buffer would then slice it alike."""
        for axis in task.axes_near(length):
            uses = {x: use | self.uses.get(x, use) for x, use in task.uses(axis).items()}
            written = [use for x, use in uses.items() if x in task.writes or x in self.writes]
            if all(len(use) == 1 for use in written):
                self.add(task)
                self.axes.append(axis)
                self.uses |= uses
                return True
        return False

    def nests(self) -> Iterator[tuple[Nest, int]]:
        for task, axis in zip(self.tasks, self.axes, strict=True):
            yield from ((nest, axis) for nest in task.nests)


class _Proposal(NamedTuple):
    before: list[Task]
    band: Band
    after: list[Task]

    @property
    def work(self) -> float:
        """How much of the program the band covers."""
        return sum(_work_of(nest, axis) for nest, axis in self.band.nests())

    @property
    def pieces(self) -> float:
        """Into how many its largest kernel can be cut, and still walk memory well."""
        nest, axis = max(self.band.nests(), key=lambda pair: pair[0].size)
        is_last = max(nest.lengths[axis + 1 :], default=1) == 1
        return self.band.length / (_SHORTEST_STRIP if is_last else 1)


def _work_of(nest: Nest, axis: int) -> float:
    """A nest counts for less if even one slice of it overflows the cache."""
    if nest.is_product:
        return nest.size / 4
    is_thick = nest.size > _THICK * nest.lengths[axis]
    return nest.size * len(nest.statements) / (3 if is_thick else 1)


def in_bands(tasks: Iterable[Task]) -> Iterator[Task | Band]:
    """The same kernels, in an order that gives the same results."""
    waiting: deque[Task | Band] = deque(tasks)
    while waiting:
        if isinstance(first := waiting[0], Band) or not (lengths := _lengths(first)):
            yield waiting.popleft()
            continue
        proposals = [_grown(waiting, n) for n in dict.fromkeys(lengths)]
        # The heaviest kernel within reach knows better which axis matters.
        reach = max(len(each.before + each.band.tasks + each.after) for each in proposals)
        heaviest = max(itertools.islice(_ahead(waiting), reach), key=lambda task: task.size)
        others = [n for n in dict.fromkeys(_lengths(heaviest)) if n not in lengths]
        proposals += [_grown(waiting, n, reach) for n in others]
        if not (most := max(each.work for each in proposals)):
            yield waiting.popleft()
            continue
        good = [each for each in proposals if each.work >= 0.75 * most]
        before, band, after = max(good, key=lambda each: each.pieces)
        for _ in (*before, *band.tasks, *after):
            waiting.popleft()
        waiting.extendleft(reversed(after))
        waiting.appendleft(band)
        waiting.extendleft(reversed(before))


def _lengths(task: Task) -> list[int]:
    is_fit = task.size >= _MIN_SIZE and not task.nests[0].is_ordered
    return [n for n in task.shape if n >= _MIN_LENGTH] if is_fit else []


def _ahead(waiting: Iterable[Task | Band]) -> Iterator[Task]:
    for each in waiting:
        if isinstance(each, Band):
            return
        yield each


def _grown(waiting: Iterable[Task | Band], length: int, reach: int = 0) -> _Proposal:
    """A kernel that cannot join goes before the band if it is independent of it, or else after."""
    before, band, after, misses = [], Band(), _Tasks(), 0
    for place, task in enumerate(_ahead(waiting)):
        if (misses > _LOOK_AHEAD and place >= reach) or len(band.tasks) >= _MAX_KERNELS:
            break
        is_late = after.precedes(task)
        if not is_late and band.takes(task, length):
            misses = 0
            continue
        misses += 1
        if is_late or band.precedes(task):
            after.add(task)
        else:
            before.append(task)
    return _Proposal(before, band, after.tasks)
