"""A nest as lines of C. Its accesses go through the pointers `a0`, `a1` and so on.

The innermost loop is left to the compiler's vectoriser, and so holds only plain arithmetic. For a
function such as `exp`, or a total of floats, it fills a small array, which a *block function* of
`library/` takes whole. So speed depends little on the compiler, and not at all on the C library.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from gradrules.program.engines.native.arena import rounded_up
from gradrules.program.engines.native.loops import (
    COMBINE,
    START,
    Action,
    Element,
    Instruction,
    Nest,
    moved_by,
)
from gradrules.program.engines.native.ordering import (
    LANES,
    TINY,
    Dimension,
    arranged,
    dimensions_of,
)
from gradrules.program.engines.native.templates import BLOCK_FUNCTIONS, VARIABLE_TYPES

_BLOCK = 256  # elements; a long sum is added up in blocks, which also keeps its error small
_SHORTEST_BLOCK = 3  # for a function; below this the C library's is quicker
_PLACE = re.compile(r"@(\d+)")
Level = tuple[str, Dimension, int]  # its variable, its range and its step


def lines_of(nest: Nest, is_portable: bool) -> list[str]:
    """Portable C calls no block function."""
    if nest.is_product:
        body = _product(nest.statements[0], dimensions_of(nest))
    else:
        body = list(_NestText(nest, is_portable).lines())
    if nest.tile is None:
        return ["{", *body, "}"]
    start, length = nest.starts[nest.tile[0]], nest.lengths[nest.tile[0]]
    return [
        "{",
        f"int64_t first = lo > {start} ? lo - {start} : 0, near = first - lo;",
        f"int64_t count = (hi < {start + length} ? hi - {start} : {length}) - first;",
        *("if (count > 0) {", *body, "}", "}"),
    ]


def _loops(dimensions: list[Dimension]) -> list[Level]:
    return [(f"i{each.axis}", each, 1) for each in dimensions]


def _header(loop: Level) -> str:
    i, dimension, step = loop
    return f"for (int64_t {i} = 0; {i} < {dimension.bound}; {i} += {step}) {{"


def _element(access: Element, loops: list[Level]) -> str:
    terms = [(i, access.strides[x.axis]) for i, x, _ in loops] + [access.drift or ("", 0)]
    return f"a{access.buffer}[{access.origin}{''.join(f' + {n} * {i}' for i, n in terms if n)}]"


def _type_of_total(reduction: Instruction) -> str:
    return "double" if reduction.dtype.kind == "f" else "int64_t"


def _product(statement: Instruction, dimensions: list[Dimension]) -> list[str]:
    a, b, c = statement.accesses

    def take(still: Element, *moving: Element) -> Dimension | None:
        fits = [x for x in dimensions if all(each.strides[x.axis] for each in moving)]
        fits = [x for x in fits if not still.strides[x.axis]]
        if (found := max(fits, key=lambda x: x.length, default=None)) is not None:
            dimensions.remove(found)
        return found

    k, m, n = take(c), take(b, c), take(a, c)
    loops = _loops(dimensions)
    args = [x.bound if x else "1" for x in (m, n, k)]
    for access, axes in ((a, (m, k)), (b, (k, n)), (c, (m, n))):
        args += [
            f"&{_element(access, loops)}",
            *[str((x and access.strides[x.axis]) or 0) for x in axes],
        ]
    call = f"gradrules_product({', '.join(args)}, {int(statement.updates)});"
    return [*map(_header, loops), call, *"}" * len(loops)]


class _NestText:
    def __init__(self, nest: Nest, is_portable: bool) -> None:
        self._statements, dimensions = arranged(nest)
        self._loops, self._is_ordered = _loops(dimensions), nest.is_ordered
        self._reductions = [
            (i, s) for i, s in enumerate(self._statements) if s.action is Action.REDUCE
        ]
        self._functions: set[int] = set()  # the statements that block functions do
        self._totals: set[int] = set()
        self._along: list[int] = []  # the reductions along the innermost loop
        if dimensions:
            self._plan_blocks(dimensions[-1], is_portable)
        # Each value is computed outside the loops that do not change it.
        self._depths: list[int] = []
        for s in self._statements:
            depths = [*map(self._depth_of, s.accesses), *[self._depths[i] for i in s.args]]
            is_effect = s.action > Action.COMPUTE
            self._depths.append(len(self._loops) if is_effect else max(depths, default=0))

    def _plan_blocks(self, inner: Dimension, is_portable: bool) -> None:
        self._along = [i for i, s in self._reductions if not s.accesses[0].strides[inner.axis]]
        if not is_portable:
            self._totals = set(self._along if inner.length >= LANES else ())
            if inner.length >= _SHORTEST_BLOCK:
                moving = moved_by(self._statements, inner.axis)
                self._functions = {i for i in moving if self._statements[i].text in BLOCK_FUNCTIONS}
        if inner.length > _BLOCK and (self._along or self._functions):
            rest = f"{inner.bound} - block"
            part = Dimension(inner.axis, _BLOCK, f"({rest} < {_BLOCK} ? {rest} : {_BLOCK})")
            self._loops[-1:] = [("block", inner, _BLOCK), *_loops([part])]

    def _depth_of(self, access: Element) -> int:
        moved = [d for d, (_, x, _) in enumerate(self._loops, 1) if access.strides[x.axis]]
        return max(moved, default=0)

    def _is_direct(self, reduction: Instruction) -> bool:
        """Whether each element of its result is reached once, with its whole total."""
        (total,) = reduction.accesses
        outer = self._loops[: self._depth_of(total)]
        return not reduction.updates and all(total.strides[x.axis] for _, x, _ in outer)

    def lines(self) -> Iterator[str]:
        for _, s in self._reductions:
            if not (s.updates or self._is_direct(s)):
                loops = [loop for loop in self._loops if s.accesses[0].strides[loop[1].axis]]
                yield from map(_header, loops)
                yield f"{_element(s.accesses[0], loops)} = {START[s.text]};"
                yield from "}" * len(loops)
        yield from self._inside(0)

    def _name(self, i: int) -> str:
        if (s := self._statements[i]).action is not Action.ADDRESS:
            return f"t{i}"
        (place,) = s.accesses
        element = _element(place, self._loops)
        return element.removesuffix("[0]") if element.endswith("[0]") else f"(&{element})"

    def _defined(self, i: int, expression: str) -> str:
        return f"{VARIABLE_TYPES[self._statements[i].dtype]} t{i} = {expression};"

    def _line(self, i: int) -> Iterator[str]:
        s = self._statements[i]
        args = list(map(self._name, s.args))
        if s.action is Action.COMPUTE:
            yield self._defined(i, s.text.format(*args))
        elif s.action is Action.LOAD:
            element = _element(s.accesses[0], self._loops)
            yield self._defined(i, f"{element} != 0" if s.dtype.kind == "b" else element)
        elif s.action is Action.STORE:
            yield f"{_element(s.accesses[0], self._loops)} {'+=' if s.updates else '='} {args[0]};"
        elif s.action is Action.REDUCE:
            yield self._gathered(i, len(self._loops), args[0])
        elif s.action is Action.RUN:
            yield _PLACE.sub(lambda place: args[int(place[1])], s.text)

    def _gathered(self, i: int, depth: int, value: str) -> str:
        """A reduction has a running total for each loop inside those that move its result."""
        s = self._statements[i]
        if self._depth_of(s.accesses[0]) < depth:
            total = before = f"r{i}_{depth - 1}"
        else:
            total = _element(s.accesses[0], self._loops)
            if not self._is_direct(s):
                before = total
            elif s.text == "sum" and depth == len(self._loops):
                before = "0"  # as in NumPy, a sum of negative zeros is positive
            else:
                return f"{total} = {value};"
        return f"{total} = {COMBINE[s.text].format(before, value)};"

    def _inside(self, depth: int) -> Iterator[str]:
        """What is inside the first `depth` loops."""
        for i, each in enumerate(self._depths):
            if each == depth:
                yield from self._line(i)
        if depth == len(self._loops):
            return
        running = [(i, s) for i, s in self._reductions if self._depth_of(s.accesses[0]) <= depth]
        for i, s in running:
            yield f"{_type_of_total(s)} r{i}_{depth} = {START[s.text]};"
        if depth == len(self._loops) - 1:
            yield from self._prefetches()
        if depth == len(self._loops) - 1 and (self._functions or self._totals):
            yield from self._in_stages()
        else:
            yield from self._loop(depth, list(self._inside(depth + 1)))
        for i, _ in running:
            yield self._gathered(i, depth, f"r{i}_{depth}")

    def _prefetches(self) -> Iterator[str]:
        """They have a loop of their own, since no vector holds them."""
        index, inner, _ = self._loops[-1]
        lines = [
            f"__builtin_prefetch(&{_element(s.accesses[0], self._loops)} + {s.text});"
            for s in self._statements
            if s.action is Action.PREFETCH and s.accesses[0].strides[inner.axis] == 1
        ]
        yield from (_header((index, inner, LANES)), *lines, "}") if lines else ()

    def _loop(self, depth: int, body: list[str]) -> Iterator[str]:
        lengths = [x.length for _, x, _ in self._loops[depth:]]
        if lengths[-1] < LANES and math.prod(lengths) <= TINY and self._loops[depth][1].is_fixed:
            yield f"#pragma GCC unroll {TINY}"
        elif len(lengths) == 1 and not self._is_ordered and self._totals.issuperset(self._along):
            yield "#pragma omp simd"
        yield from (_header(self._loops[depth]), *body, "}")

    def _in_stages(self) -> Iterator[str]:
        """The innermost loop as several, between which block functions run on the arrays `s...`.

        A value's stage is the number of block functions that lead to it, one after another. A later
        stage loads again what was loaded, and takes from an array what was computed.
        """
        statements, last = self._statements, len(self._loops)
        index, inner, _ = self._loops[-1]
        stages: list[int] = []
        for i, s in enumerate(statements):
            stages.append(max((stages[j] for j in s.args), default=0) + (i in self._functions))
        arrays: dict[str, str] = {}  # with their types
        bodies: list[list[str]] = [[] for _ in range(max(stages) + 1)]
        calls: list[list[str]] = [[] for _ in bodies]
        made: dict[int, list[int]] = {}  # the stages in which each value has a variable

        def put(array: str, kind: str, i: int, stage: int) -> None:
            """Have a stage fill an array with value i."""
            if array not in arrays:
                arrays[array] = kind
                need(i, stage)
                bodies[stage].append(f"{array}[{index}] = t{i};")

        def need(i: int, stage: int) -> None:
            """Give value i a variable in a stage."""
            s = statements[i]
            if self._depths[i] < last or stage in made.setdefault(i, []):
                return
            if i in self._functions or (made[i] and s.action is Action.COMPUTE):
                if i not in self._functions:
                    put(f"s{i}", VARIABLE_TYPES[s.dtype], i, made[i][0])
                bodies[stage].append(self._defined(i, f"s{i}[{index}]"))
            else:
                for j in s.args:
                    need(j, stage)
                bodies[stage] += self._line(i)
            made[i].append(stage)

        for stage in range(len(bodies)):
            effects: list[str] = []
            for i, s in enumerate(statements):
                if i in self._functions and stages[i] == stage + 1:
                    names = [f"s{i}", f"s{i}_"][: len(s.args)]
                    for name, j in zip(names, s.args, strict=True):
                        put(name, "double", j, stage)
                    args = ", ".join([*names, inner.bound])
                    calls[stage].append(f"{BLOCK_FUNCTIONS[s.text]}({args});")
                elif i in self._totals and stages[i] == stage:
                    kind = _type_of_total(s)
                    put(f"s{i}", kind, s.args[0], stage)
                    function = f"gradrules_{s.text}_of_{kind}"
                    calls[stage].append(f"r{i}_{last - 1} = {function}(s{i}, {inner.bound});")
                elif s.action > Action.COMPUTE and stages[i] == stage:
                    for j in s.args:
                        need(j, stage)
                    effects += self._line(i)
            bodies[stage] += effects
        yield "{"
        room = rounded_up(inner.length, LANES)
        yield from (f"BLOCK {kind} {name}[{room}];" for name, kind in arrays.items())
        for body, after in zip(bodies, calls, strict=True):
            yield from (*self._loop(last - 1, body), *after)
        yield "}"
