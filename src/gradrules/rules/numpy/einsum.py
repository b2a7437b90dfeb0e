"""`np.einsum`, as diagonals, sums and matrix products of two operands at a time."""

import itertools
import math
import operator
import string
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.arrays.views import bind_view
from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.tangents import Scatter
from gradrules.rules.numpy.common import unwrapped

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
# A letter's place in _LETTERS, or for an axis of the ellipsis its negative place from the right.
Labels = list[int]


class Term(NamedTuple):
    """An operand with a different label on each axis."""

    array: Any
    labels: Labels


def merge_axes(a: Any, *, into: tuple[int, ...]) -> Any:
    """The view in which axis `i` runs along axis `into[i]`. It is writable."""
    return np.einsum(a, list(into), sorted(set(into)))


MERGE_AXES = operation(merge_axes)


@builtin.grad(MERGE_AXES, linear=True, rearranges=True, selects=True, view=True)
def _merge_axes(a: Any, *, into: tuple[int, ...]) -> Any:
    value = bind_view(MERGE_AXES, a, into=into)
    grid = np.indices(value.shape, sparse=True)
    return value, lambda g: (Scatter(tuple(grid[axis] for axis in into), g),)


def _spelled(sublist: Any) -> str:
    if not all(item is ... or 0 <= operator.index(item) < len(_LETTERS) for item in sublist):
        raise ValueError("subscript is not within the valid range [0, 52)")
    return "".join("..." if item is ... else _LETTERS[item] for item in sublist)


def _subscripts(operands: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The subscripts and the arrays, from either form of the call."""
    first = operands[0]
    if isinstance(first, (str, bytes)):
        return (first if isinstance(first, str) else first.decode()).replace(" ", ""), operands[1:]
    inputs = ",".join(map(_spelled, operands[1::2]))
    if len(operands) % 2:
        return f"{inputs}->{_spelled(operands[-1])}", operands[:-1:2]
    return inputs, operands[::2]


def _labels(text: str, hidden: int) -> Labels:
    """The labels of one operand, whose ellipsis stands for `hidden` axes."""
    before, dots, after = text.partition("...")
    if not set(before + after) <= set(_LETTERS):
        raise ValueError(f"invalid einsum subscripts {text!r}: use letters, and at most one '...'")
    middle = range(-hidden, 0) if dots else ()
    return [*map(_LETTERS.index, before), *middle, *map(_LETTERS.index, after)]


def _parse(subscripts: str, arrays: Sequence[Any]) -> tuple[list[Labels], Labels]:
    left, arrow, right = subscripts.partition("->")
    if len(texts := left.split(",")) != len(arrays):
        raise ValueError(f"einsum has subscripts for {len(texts)} operands, but got {len(arrays)}")
    inputs = []
    for text, array in zip(texts, arrays, strict=True):
        inputs.append(_labels(text, array.ndim - len(text.replace("...", ""))))
        if len(inputs[-1]) != array.ndim:
            raise ValueError(f"the einsum subscripts {text!r} do not fit the shape {array.shape}")
    every = sorted(itertools.chain(*inputs))
    if not arrow:
        return inputs, sorted({i for i in every if i < 0 or every.count(i) == 1})
    hidden = {i for i in every if i < 0}
    output = _labels(right, len(hidden))
    if len(set(output)) < len(output) or not hidden <= set(output) <= set(every):
        raise ValueError(
            f"the einsum output {right!r} must name axes of the inputs once each, and keep '...'"
        )
    return inputs, output


def _diagonal(array: Any, labels: Labels) -> Term:
    distinct = list(dict.fromkeys(labels))
    if len(distinct) < len(labels):
        array = bind_view(MERGE_AXES, array, into=tuple(map(distinct.index, labels)))
    return Term(array, distinct)


def _sizes(terms: Sequence[Term]) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for array, labels in terms:
        for label, n in zip(labels, array.shape, strict=True):
            (sizes[label],) = np.broadcast_shapes(sizes.get(label, 1), n)
    return sizes


def _reshaped(array: Any, shape: Sequence[int]) -> Any:
    return array if array.shape == tuple(shape) else np.reshape(array, shape)


def _ordered(term: Term, labels: Labels) -> Any:
    if labels == term.labels:
        return term.array
    return np.transpose(term.array, [term.labels.index(i) for i in labels])


def _unstretched(term: Term, sizes: dict[int, int]) -> Term:
    """Without the axes of length 1 that broadcast, since the term is constant along them."""
    labels = [i for i, n in zip(term.labels, term.array.shape, strict=True) if n == sizes[i]]
    return Term(_reshaped(term.array, [sizes[i] for i in labels]), labels)


def _summed(term: Term, kept: Collection[int]) -> Term:
    axes = tuple(axis for axis, i in enumerate(term.labels) if i not in kept)
    return Term(np.sum(term.array, axes), [i for i in term.labels if i in kept]) if axes else term


def _product(a: Term, b: Term, kept: set[int], sizes: dict[int, int]) -> Term:
    a, b = _summed(a, kept | {*b.labels}), _summed(b, kept | {*a.labels})
    rows = [i for i in a.labels if i not in b.labels]
    columns = [i for i in b.labels if i not in a.labels]
    stack = [i for i in a.labels if i in b.labels and i in kept]
    inner = [i for i in a.labels if i in b.labels and i not in kept]

    def grouped(term: Term, *groups: Labels) -> Any:
        shape = [math.prod(sizes[i] for i in group) for group in groups]
        return _reshaped(_ordered(term, list(itertools.chain(*groups))), shape)

    if not inner or not (rows or columns):  # nothing is formed that is larger than it must be
        labels = a.labels + columns
        x, y = (grouped(t, *[[i] if i in t.labels else [] for i in labels]) for t in (a, b))
        return _summed(Term(x * y, labels), kept)
    lead = [stack] if stack else []
    result = grouped(a, *lead, rows, inner) @ grouped(b, *lead, inner, columns)
    labels = stack + rows + columns
    return Term(_reshaped(result, [sizes[i] for i in labels]), labels)


def _contracted(terms: list[Term], output: Labels) -> Any:
    sizes = _sizes(terms)
    terms = [_unstretched(term, sizes) for term in terms]

    def others(pair: tuple[int, int]) -> list[Term]:
        return [term for k, term in enumerate(terms) if k not in pair]

    def needed(pair: tuple[int, int]) -> set[int]:
        return set(output).union(*[term.labels for term in others(pair)])

    def growth(pair: tuple[int, int]) -> tuple[bool, int]:
        a, b = (set(terms[k].labels) for k in pair)
        new, x, y = (math.prod(sizes[i] for i in s) for s in ((a | b) & needed(pair), a, b))
        return a.isdisjoint(b), new - x - y

    while len(terms) > 1:
        pair = min(itertools.combinations(range(len(terms)), 2), key=growth)
        terms = [*others(pair), _product(terms[pair[0]], terms[pair[1]], needed(pair), sizes)]
    return _ordered(_summed(terms[0], output), output)


@builtin.composite(np.einsum)
def _einsum(
    *operands: Any,
    optimize: Any = False,  # it only picks an order of contraction, and one is always picked here
    dtype: Any = None,
    order: Any = "K",
    casting: Any = "safe",
) -> Any:
    subscripts, given = _subscripts(operands)
    arrays = [as_array(array) for array in given]
    inputs, output = _parse(subscripts, arrays)
    terms = list(map(_diagonal, arrays, inputs))
    if len(terms) == 1 and output and len(output) == len(terms[0].labels):
        # NumPy gives a view here, whatever the options say.
        return np.transpose(terms[0].array, [terms[0].labels.index(i) for i in output])
    dtype = np.result_type(*[a.dtype for a in arrays]) if dtype is None else np.dtype(dtype)
    for array in arrays:
        if not np.can_cast(array.dtype, dtype, casting):
            raise TypeError(f"cannot cast {array.dtype} to {dtype} by the rule {casting!r}")
    terms = [Term(array.astype(dtype, copy=False), labels) for array, labels in terms]
    result = _contracted(terms, output).astype(dtype, copy=False)  # sums widen small integers
    if not output:
        return unwrapped(result)
    if (order := (order or "K").upper()) == "A":
        raise unsupported(np.einsum, "order='A'")
    return result if order == "K" else np.copy(result, order)


builtin.constant(np.einsum_path)
