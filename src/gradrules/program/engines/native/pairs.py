"""Complex values in the graph, whose nodes are all real.

Kernels compute with the real and the imaginary *part*, as two nodes. Python and compiled libraries
want them *interleaved*: one node with a last axis of length 2, which is NumPy's layout. A complex
Var has both forms, and the one that nothing reads is never computed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gradrules.core.values import DType, Shape
from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.templates import Unsupported, is_native
from gradrules.program.ir import Var

if TYPE_CHECKING:
    from gradrules.program.engines.native.lower import Lowering

PART_TYPES: dict[DType, DType] = {np.dtype("D"): np.dtype("d"), np.dtype("F"): np.dtype("f")}
Parts = tuple[GraphNode, GraphNode]


def has_parts(value: Any) -> bool:
    return value.dtype in PART_TYPES and 0 not in value.shape


def form_of(value: Any) -> tuple[Shape, DType] | None:
    """The shape and dtype of the node that holds a value, if one can."""
    if is_native(value):
        return value.shape, value.dtype
    return ((*value.shape, 2), PART_TYPES[value.dtype]) if has_parts(value) else None


def complex_of(real: Any, imag: Any) -> Any:
    """A step that only the native engine sees."""
    raise NotImplementedError


def formula(*operands: Any, template: str, dtype: DType) -> Any:
    """A step that only the native engine sees: a C template over operands cast to `dtype`."""
    raise NotImplementedError


class ComplexNodes:
    def __init__(self, lowering: Lowering) -> None:
        self._low = lowering
        self._parts: dict[GraphNode, Parts] = {}
        self._interleaved: dict[Parts, GraphNode] = {}

    def interleave(self, real: GraphNode, imag: GraphNode) -> GraphNode:
        if (real, imag) not in self._interleaved:
            low, shape = self._low, real.shape
            columns = [low.reshape(part, (*shape, 1)) for part in (real, imag)]
            node = low.join(Var((*shape, 2), real.dtype, True), columns, len(shape))
            self._interleaved[real, imag], self._parts[node] = node, (real, imag)
        return self._interleaved[real, imag]

    def split(self, node: GraphNode) -> Parts:
        if node not in self._parts:
            low, shape = self._low, node.shape[:-1]
            views = [
                low.view(node, shape, (*g.identity_map(len(shape)), (-1, 0, k))) for k in (0, 1)
            ]
            # As maps, since Python could not be handed a real window of a complex array.
            real, imag = (low.map("{0}", node.dtype, view) for view in views)
            self._interleaved[real, imag], self._parts[node] = node, (real, imag)
        return self._parts[node]

    def parts(self, ref: Any, dtype: DType) -> Parts:
        """Those of a step's argument, which may be real, cast to a real dtype."""
        low = self._low
        if type(ref) is not Var:
            return low.operand(np.real(ref), dtype), low.operand(np.imag(ref), dtype)
        if ref.dtype.kind != "c":
            return low.operand(ref, dtype), low.broadcast(low.operand(0, dtype), ref.shape)
        if ref not in low.node_of:
            raise Unsupported
        real, imag = self.split(low.node_of[ref])
        return (
            (real, imag) if real.dtype == dtype else (low.cast(real, dtype), low.cast(imag, dtype))
        )

    def numbers(self, ref: Any, dtype: DType) -> GraphNode:
        """A step's argument in a dtype: interleaved if that is complex."""
        if dtype not in PART_TYPES:
            return self._low.operand(ref, dtype)
        if type(ref) is Var:
            return self.interleave(*self.parts(ref, PART_TYPES[dtype]))
        with np.errstate(all="ignore"):
            return self._low.operand(
                np.array(ref, dtype, order="C")[..., None].view(PART_TYPES[dtype])
            )
