"""Nests as the body of a C function.

The body names no address and no constant: it takes its operands from a table, `p`. So kernels
that differ only in their data have the same text, and share one compiled function.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from gradrules.program.engines.native.graph import Buffer
from gradrules.program.engines.native.loops import Element, Nest
from gradrules.program.engines.native.statements import lines_of
from gradrules.program.engines.native.templates import C_TYPES

_NEIGHBOURS = 16  # elements, within which the compiler should see that accesses lie together


class Kernel:
    """`body` has a pointer `a0`, `a1`, ... to each operand: a buffer and an offset in elements."""

    def __init__(self, nests: Iterable[Nest], is_portable: bool = False) -> None:
        self.operands: list[tuple[Buffer, Any]] = []
        self._pointers: dict[object, tuple[int, int]] = {}
        bound = [nest.with_accesses(functools.partial(self._bound, nest)) for nest in nests]
        self.is_tiled = bound[0].tile is not None
        self.body = _body(tuple(bound), is_portable)

    def _bound(self, nest: Nest, access: Element) -> Element:
        """The access from a pointer, at the nest's first index."""
        buffer, origin, strides, drift = access
        shift = sum(map(int.__mul__, strides, nest.starts))
        key: object = buffer, origin, strides
        if buffer.is_local:
            key, shift, origin = buffer, shift + origin, 0
        elif 1 < (row := max(strides, default=0)) <= _NEIGHBOURS and type(origin) is int:
            shift, origin = shift + origin % row, origin - origin % row
            key = buffer, origin, strides
        if (found := self._pointers.get(key)) is None:
            at = 0 if buffer.is_local else shift
            found = self._pointers[key] = len(self.operands), at
            self.operands.append((buffer, origin + at))
        return Element(found[0], shift - found[1], strides, drift)

    @functools.cached_property
    def text(self) -> str:
        """With the pointers taken from the table, which for a local buffer holds an offset."""
        lines = [
            f"{C_TYPES[b.dtype]} *a{i} = "
            + (f"(void *)(local + (intptr_t)p[{i}]);" if b.is_local else f"p[{i}];")
            for i, (b, _) in enumerate(self.operands)
        ]
        return "\n".join([*lines, self.body, f"return p + {len(self.operands)};"])

    def private_buffers(self) -> list[Buffer]:
        return [buffer for buffer, _ in self.operands if buffer.is_private and not buffer.is_local]


@functools.lru_cache(maxsize=512)  # a long trace repeats a few kernels
def _body(nests: tuple[Nest, ...], is_portable: bool) -> str:
    return "\n".join(line for nest in nests for line in lines_of(nest, is_portable))
