"""Elementwise calls on large arrays, where a new array costs more than the arithmetic in it.

So the tape keeps only what the partials read, and the sweep leaves a broadcast cotangent compact,
sums before it scales, and puts a product into a factor that nothing else needs.
"""

from __future__ import annotations

import dis
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.core.linear_maps import Elementwise, force, holds_pythons
from gradrules.core.operation import Operation, operation
from gradrules.core.snapshots import unrepeated
from gradrules.core.tangents import spread, sum_to
from gradrules.core.values import Array, Function, Plain, Shape
from gradrules.traces.sweep import FLOAT, Node, Parents, Sweep

POWER, SQUARE = operation(np.power), operation(np.square)
_NUMBERS = {int, float, np.float64}
_MOST_AXES = 26  # that einsum has names for


class Recomputed(Elementwise):
    """Its partials do not read the result, so that is computed again if a search asks for it."""

    __slots__ = ()

    def __init__(self, op: Operation, partials: Function, args: Sequence[Any]) -> None:
        self.op, self.partials, self.args = op, partials, args

    @property
    def value(self) -> Any:
        return self.op.evaluate(*self.args)

    def kept_value(self) -> None:
        return None


@functools.cache
def _reads_result(partials: Function) -> bool:
    """Whether a rule's code may use its first parameter."""
    code = getattr(partials, "__code__", None)
    if code is None or not code.co_argcount or code.co_varnames[0] in code.co_cellvars:
        return True
    operands = [each.argval for each in dis.get_instructions(code)]
    return any(code.co_varnames[0] in (x if type(x) is tuple else (x,)) for x in operands)


def lean(op: Operation, value: Array, args: Sequence[Any], parents: Parents) -> Elementwise:
    """The derivative of a smooth ufunc with a float64 result, holding as little as it can."""
    if op is POWER and parents[1] is None and type(args[1]) in _NUMBERS and args[1] == 2:
        op, args = SQUARE, args[:1]
    assert op.derivative is not None
    partials = op.derivative.rule
    if op.traits.linear:
        return Elementwise(op, partials, None, [None] * len(args))
    args = [np.float64(arg) if type(arg) in _NUMBERS else arg for arg in args]
    if any(map(holds_pythons, args)):  # those of `prepare`, which get their dtype from the result
        return Elementwise(op, partials, value, args)
    if op.traits.multilinear and None in parents:  # only the constant factor is needed
        args[parents[0] is None] = None
        return Elementwise(op, partials, None, args)
    if _reads_result(partials):
        return Elementwise(op, partials, value, args)
    return Recomputed(op, partials, args)


class LargeNode(Node):
    """A smooth built-in ufunc on plain float64 values, with a large result."""

    __slots__ = ()

    def __init__(self, op: Operation, value: Plain, args: Sequence[Any], parents: Parents) -> None:
        derivative = lean(op, value, args, parents)
        super().__init__(value, derivative, parents[: len(derivative.args)])

    def backward(self, sweep: Sweep) -> None:
        sums, derivative = sweep.cotangents, self.derivative
        g = sums.get(self)
        if sweep.live is not None or type(g) is not np.ndarray or derivative is None:
            return super().backward(sweep)
        assert isinstance(derivative, Elementwise)
        del sums[self]
        op, value, args = derivative.op, derivative.kept_value(), derivative.args
        # The 2 of a square, the commonest partial, can often scale a compact cotangent instead.
        scale, partials = (2, args[0]) if op is SQUARE else (1, derivative.partials(value, *args))
        partials = partials if type(partials) is tuple else (partials,)
        terms: list[tuple[Node, Any]] = []
        for i, parent in enumerate(self.parents):
            if parent is not None and (p := force(partials[i], op, i)) is not None:
                terms.append((parent, p))
        # The last may take `g` over, which saves most if it is only handed on.
        if len(terms) == 2 and terms[0][0].shape == self.shape:
            if terms[1][0].shape != self.shape or _is_one(terms[0][1]):
                terms.reverse()
        is_mine = self in sums.owned
        for i, (parent, p) in enumerate(terms):
            if parent.shape != self.shape:
                sums.add(parent, _summed_product(g, p, scale, parent.shape), bool(parent.shape))
                continue
            is_final = i == len(terms) - 1
            needed = (value, *args, None if is_final else terms[-1][1])
            spare = p if self._is_temporary(p, needed) else None
            sums.add(parent, *_product(g, p, scale, spare, is_mine and is_final))
            is_mine = is_mine and sums[parent] is not g
        if sweep.is_last:
            self.derivative = None  # the rest of the sweep can reuse the memory
            sweep.has_freed = True
        return None

    def _is_temporary(self, p: object, others: Sequence[object]) -> bool:
        """Whether a partial was made for this sweep, and is none of the values still needed."""
        if type(p) is not np.ndarray or p.base is not None or not p.flags.writeable:
            return False
        return p.shape == self.shape and p.dtype == FLOAT and id(p) not in map(id, others)


def _is_one(p: object) -> bool:
    return type(p) in _NUMBERS and p == 1


def _product(g: Plain, p: Any, scale: int, spare: Any, owns_g: bool) -> tuple[Array, bool]:
    """`g * p * scale`, and whether nothing else refers to it. It may go into `spare`."""
    shape = g.shape
    if scale == 1 and _is_one(p):
        return g, owns_g
    if 0 in g.strides:  # as a sum's pullback gives
        g, scale = unrepeated(g) * scale, 1
        if spare is not None and g.size == 1 and g.item() == 1:
            return spare, True
    elif spare is None and owns_g:
        spare = g
    product = np.multiply(g, p, out=spare)
    if scale != 1:
        product *= scale
    return spread(product, shape), product.shape == shape


def _summed_product(g: Plain, p: Any, scale: int, shape: Shape) -> Any:
    """`g * p * scale`, summed to the shape of an argument that was broadcast."""
    if type(p) in _NUMBERS and math.isfinite(p):
        return sum_to(g, shape) * (p * scale)
    if np.shape(p) != g.shape or 0 in g.strides or g.ndim > _MOST_AXES:
        return sum_to(_product(g, p, scale, None, False)[0], shape)
    axes, extra = list(range(g.ndim)), g.ndim - len(shape)
    total = np.einsum(g, axes, p, axes, [extra + i for i, n in enumerate(shape) if n != 1])
    return total.reshape(shape) * scale
