"""Sparse Jacobians and Hessians: find the pattern, colour it, and differentiate once per colour."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from gradrules.arrays.views import ArrayBox, assign
from gradrules.core.containers import flatten_data
from gradrules.core.layout import copy_in_layout, laid_out_as
from gradrules.core.levels import is_tracked, recording_trace
from gradrules.core.operands import as_array, is_number
from gradrules.core.values import Array, Plain
from gradrules.errors import ArgumentError, NoRuleError
from gradrules.operators import dense
from gradrules.operators.arguments import Leaves, as_output, untracked
from gradrules.operators.backend import Backend
from gradrules.operators.modes import (
    FIRST_ORDER,
    Automatic,
    Forward,
    Reverse,
    check_backend_type,
)
from gradrules.operators.products import Recording, Unary, push
from gradrules.operators.reruns import repeated
from gradrules.traces.dependence import Dependence
from gradrules.traces.watchful import unwatched
from gradrules.tracked import box

_FOR_COLOURS = "for the entries of a sparse matrix"


class Sparse(Backend):
    """Gives Jacobians and Hessians as `scipy.sparse.csr_array`, with all leaves ravelled in order.

    `inner` does the differentiating. A `pattern`, dense or sparse, is used instead of finding one.
    """

    def __init__(self, inner: Backend | None = None, pattern: Any = None) -> None:
        if pattern is not None and np.ndim(pattern) != 2:
            raise ArgumentError(f"pattern must be a dense or sparse matrix, not {pattern!r}.")
        self.inner, self.pattern = inner, pattern
        self._first = Automatic() if inner is None else check_backend_type(inner)
        self.mode, self._uses_traces = self._first.mode, self._first._uses_traces
        self._takes_differences = self._first._takes_differences
        for name in (*FIRST_ORDER, "hvp", "_along"):
            if not name.endswith("jacobian"):
                setattr(self, name, getattr(self._first, name))

    def __repr__(self) -> str:
        return f"Sparse({'' if self.inner is None else repr(self.inner)})"

    def fallback(self) -> Backend:
        return Sparse((self.inner or Forward()).fallback(), self.pattern)

    def value_and_jacobian(self, f: Unary, x: object, /) -> tuple[Any, Any]:
        imported = self._first._imported(f)
        with repeated(imported, x, _FOR_COLOURS) as again:
            return self._matrix(again, again, x, self.inner if imported is f else Reverse())

    def hessian(self, f: Unary, x: object, /) -> Any:
        outer = None if self.inner is None else self.inner._outer()
        with repeated(f, x, _FOR_COLOURS) as again:
            structure = functools.partial(Reverse().gradient, self._first._imported(again))
            gradient = functools.partial(self._first.gradient, again)
            return self._matrix(gradient, structure, x, outer)[1]

    def _matrix(self, f: Unary, alike: Unary, x: object, by: Backend | None) -> tuple[Any, Any]:
        """`alike` is the same function, in a form whose dependence can be followed."""
        recorder = recording_trace()
        if recorder is None or recorder.unrolls or self.pattern is not None:
            return self._coloured(f, alike, x, by)
        recorder.unrolls = "Sparse finds its pattern along one path, unless it is given pattern="
        try:
            return self._coloured(f, alike, x, by)
        finally:
            recorder.unrolls = ""

    def _coloured(self, f: Unary, alike: Unary, x: object, by: Backend | None) -> tuple[Any, Any]:
        inputs = Leaves.of(x)
        point = _ravelled(inputs.values)

        def flat(vector: Array) -> Any:
            return _ravelled(flatten_data(f(inputs.replaced(_split(vector, inputs))))[0])

        if self.pattern is None:
            try:
                value, pattern = _detect(alike, inputs)
            except Exception as error:
                error.add_note(
                    "gradrules: Sparse traces f to find the pattern, unless given pattern=."
                )
                raise
        else:
            if self._uses_traces:  # with no tangents, but where later runs can be compared with it
                value = push(f, x, [None] * len(inputs.values))[0]
            else:
                result = as_output(f(inputs.replaced([*map(copy_in_layout, inputs.values)])), f)
                value = result.replaced(result.values)
            pattern = _csr(self.pattern) != 0
            shape = (_ravelled(flatten_data(value)[0]).size, point.size)
            if pattern.shape != shape:
                raise ArgumentError(
                    f"the pattern has shape {pattern.shape}, but the matrix {shape}."
                )
        if any(np.iscomplexobj(leaf) for leaf in (point, *flatten_data(value)[0])):
            raise ArgumentError("Sparse needs real values. Pass real and imaginary parts apart.")
        pattern.sort_indices()
        data = _entries(flat, point, pattern, by)
        if self.pattern is not None:
            _probe(flat, point, pattern, data, by or Forward())
        if is_tracked(data):
            raise NoRuleError(
                "a sparse matrix cannot be differentiated again. Use a dense backend."
            )
        if (recorder := recording_trace()) is not None and type(data) is np.ndarray:
            data = recorder.lift(data)
        return value, flatten_data(pattern)[1].build([data])


def _csr(*args: object, **kwargs: object) -> Any:
    try:
        from scipy.sparse import csr_array
    except ImportError as error:
        raise ImportError("gr.Sparse needs SciPy: pip install scipy") from error
    return csr_array(*args, **kwargs)


def _ravelled(leaves: list[Any]) -> Any:
    arrays = [
        np.ravel(as_array(leaf))
        for leaf in leaves
        if is_number(leaf) or isinstance(leaf, np.ndarray)
    ]
    return arrays[0] if len(arrays) == 1 else np.concatenate([np.zeros(0, np.float16), *arrays])


def _split(vector: Array, inputs: Leaves) -> list[Any]:
    parts, start = [], 0
    for value in inputs.values:
        part = np.reshape(vector[start : (start := start + value.size)], value.shape)
        part = part.astype(value.dtype if part.dtype.kind == "f" else part.dtype)
        part = laid_out_as(value, part) if isinstance(value, np.ndarray) else part[()]
        if isinstance(part, ArrayBox):
            part._view = None  # it alone has the memory, and is an argument as in the first run
        parts.append(part)
    return parts


def _detect(f: Unary, inputs: Leaves) -> tuple[Any, Any]:
    """The value, and the pattern of the Jacobian."""
    size = sum(value.size for value in inputs.values)
    with Dependence(size) as trace:
        boxes, start = [], 1
        for value in inputs.values:
            numbers = np.arange(start, start := start + value.size).reshape(value.shape)
            boxes.append(box(copy_in_layout(value), trace, numbers))
        trace.watch(inputs.values, ())
        result = as_output(f(inputs.replaced(boxes)), f)
        trace.settle(())
        rows = _ravelled([trace.numbers(leaf) for leaf in result.leaves if is_number(leaf)])
        value = untracked(result.replaced(result.values), trace)
    if trace.topics:  # a colour may miss the move that flips a tie, and a tape misses none
        Recording(f, inputs.replaced(inputs.values))
    sizes, members = trace.sets.members(rows.astype(np.intp))
    indptr = np.append(0, np.cumsum(sizes))
    return value, _csr((np.ones(len(members), bool), members, indptr), shape=(len(rows), size))


def colour_rows(pattern: Any) -> Plain:
    """Greedy colours for the rows of a CSR pattern, so that rows of one colour share no column."""
    used = [0] * pattern.shape[1]  # for each column, its colours as bits
    indices, colours = pattern.indices.tolist(), []
    for start, stop in itertools.pairwise(pattern.indptr.tolist()):
        columns, taken = indices[start:stop], 0
        for column in columns:
            taken |= used[column]
        free = ~taken & (taken + 1)
        for column in columns:
            used[column] |= free
        colours.append(free.bit_length() - 1)
    return np.array(colours, np.intp)


def _rows_for_reverse(pattern: Any, by: Backend | None) -> Any:
    """Long rows would need a colour for each of their columns, so reverse mode takes those."""
    lengths = np.diff(pattern.indptr)
    if by is not None:
        return np.full(len(lengths), by.mode == "reverse")

    def colours(limit: int) -> int:
        rest = pattern.indices[np.repeat(lengths > limit, lengths)]
        reverse = np.bincount(rest).max() + 1 if rest.size else 0  # the 1 pays for another pass
        return int(lengths.max(initial=0, where=lengths <= limit) + reverse)

    limits = [2**k - 1 for k in range(int(lengths.max(initial=0)).bit_length() + 1)]
    return lengths > min(reversed(limits), key=colours)


def _entries(f: Unary, x: Array, pattern: Any, by: Backend | None) -> Array:
    rows, columns = np.repeat(np.arange(pattern.shape[0]), np.diff(pattern.indptr)), pattern.indices
    reverse = _rows_for_reverse(pattern, by)
    data = np.zeros(len(rows), x.dtype)
    if (chosen := ~reverse[rows]).any():
        colours = colour_rows(pattern[~reverse].T.tocsr())
        found = _columns(f, x, colours, by or Forward(dense.chunk_for(max(pattern.shape))))
        data = assign(data, _places(chosen), found[rows[chosen], colours[columns[chosen]]])
    if (chosen := reverse[rows]).any():
        (picked,) = np.nonzero(reverse)
        colours = np.zeros(len(reverse), np.intp)
        colours[picked] = colour_rows(pattern[reverse])
        count = colours.max() + 1
        found = (by or Reverse()).jacobian(lambda p: _sums(f(p)[picked], colours[picked], count), x)
        data = assign(data, _places(chosen), found[colours[rows[chosen]], columns[chosen]])
    return data


def _columns(f: Unary, x: Array, colours: Plain, by: Backend) -> Any:
    """For each colour, the sum of the Jacobian's columns that have it."""
    count = colours.max() + 1
    if by._uses_traces:
        return by.jacobian(lambda c: f(x + unwatched(c)[colours]), np.zeros(count, x.dtype))
    # A backend that sees only values takes the size of its steps from x.
    return np.stack(
        [by._push(f, x, [(colours == c).astype(x.dtype)])[1][0] for c in range(count)], 1
    )


def _places(mask: Plain) -> object:
    return ... if mask.all() else np.flatnonzero(mask)


def _sums(values: Array, groups: Plain, count: int) -> Any:
    return assign(np.zeros(count, values.dtype), groups, values, add=True)


def _probe(f: Unary, x: Array, pattern: Any, data: Array, by: Backend) -> None:
    """An entry outside the pattern is lost, and spoils others. A random product shows it."""
    (m, n), columns = pattern.shape, pattern.indices
    rows = np.repeat(np.arange(m), np.diff(pattern.indptr))
    rng = np.random.default_rng(0)
    if by.mode == "forward":
        v = rng.uniform(1, 2, n).astype(x.dtype)
        expected, terms, groups = by._push(f, x, [v])[1][0], data * v[columns], rows
    else:
        v = rng.uniform(1, 2, m).astype(x.dtype)
        expected, terms, groups = by._pullback(f, x)[1]([v])[0], data * v[rows], columns
    size = m if by.mode == "forward" else n
    scale = _sums(np.abs(terms), groups, size)
    precision = float(np.finfo(x.dtype).eps)
    tolerance = precision**0.6 * scale
    if not by._uses_traces:  # differences leave noise also where a derivative is zero
        tolerance = precision**0.35 * (scale + 1e-3 * np.median(scale))
    wrong = np.abs(_sums(terms, groups, size) - (0 if expected is None else expected)) > tolerance
    if np.any(wrong):
        line = "row" if by.mode == "forward" else "column"
        raise ArgumentError(
            f"the pattern given to Sparse misses an entry in {line} {int(np.argmax(wrong))}. Mend "
            "it, or leave pattern= out to have it found."
        )
