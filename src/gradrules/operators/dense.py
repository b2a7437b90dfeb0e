"""Dense Jacobians, put together from products with the columns of the identity matrix."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gradrules.core.containers import LEAF, Structure, flatten_data
from gradrules.core.forms import SparseForm
from gradrules.core.memory import room
from gradrules.core.operands import is_inexact, is_number, shape_of
from gradrules.core.tangents import Spec
from gradrules.core.values import Array, Parts
from gradrules.errors import ArgumentError
from gradrules.operators.arguments import Leaves, fresh

# A product takes seeds that are stacks of the given size, or single ones if that is None.
Product = Callable[[Parts, int | None], Parts]
BATCH_ELEMENTS = 1 << 22


def coordinates(specs: list[Spec]) -> int:
    """How many real numbers some values hold."""
    return sum(math.prod(spec.shape) * _parts(spec) for spec in specs)


def _parts(spec: Spec) -> int:
    return 2 if spec.dtype.kind == "c" else 1


def chunk_for(largest: int) -> int:
    """How many seeds to carry at once through arrays of up to this size."""
    return max(1, BATCH_ELEMENTS // max(largest, 1))


def check_size(rows: int, columns: int) -> None:
    if rows * columns <= BATCH_ELEMENTS:
        return
    memory, limit = room()
    if 8 * rows * columns > memory / 3:  # putting the chunks together takes copies
        raise ArgumentError(
            f"a dense {rows:,} by {columns:,} matrix of derivatives needs "
            f"{8 * rows * columns / 2**30:,.1f} GiB, and thrice that while it is put together. "
            f"That is too much for {limit}. Pass backend=gr.Sparse(), or use products: gr.hvp, "
            "gr.jvp and gr.vjp."
        )


def unit_seeds(specs: list[Spec], chunk: int, first: int = 0) -> Iterator[tuple[Parts, int]]:
    """Stacks of unit vectors: for each leaf in turn its real parts, then its imaginary ones."""
    total = coordinates(specs)
    for start in range(first, total, chunk):
        rows, offset = np.arange(start, min(start + chunk, total)), 0
        seeds: Parts = []
        for spec in specs:
            size = math.prod(spec.shape)
            (hit,) = np.nonzero((rows >= offset) & (rows < offset + size * _parts(spec)))
            seed = None
            if hit.size:
                seed = np.zeros((len(rows), size), spec.dtype)
                part, element = np.divmod(rows[hit] - offset, size)
                seed[hit, element] = np.where(part, 1j, 1) if _parts(spec) == 2 else 1
                seed = seed.reshape(len(rows), *spec.shape)
            seeds.append(seed)
            offset += size * _parts(spec)
        yield seeds, len(rows)


def _responses(
    product: Product, sources: list[Spec], targets: Callable[[], list[Spec]], chunk: int
) -> list[list[list[Any]]]:
    """[target][source][part]: the responses to unit seeds, shaped `source + target`."""
    chunks: list[Parts] = []
    for seeds, size in unit_seeds(sources, chunk):
        if size == 1:
            found = product([None if seed is None else seed[0] for seed in seeds], None)
            found = [None if part is None else np.expand_dims(part, 0) for part in found]
        else:
            found = product(seeds, size)
        if not chunks:
            check_size(coordinates(targets()), coordinates(sources))
        zeros = (Spec((size, *spec.shape), spec.dtype) for spec in targets())
        chunks.append([z.zeros() if p is None else p for p, z in zip(found, zeros, strict=True)])
    blocks = []
    for i, target in enumerate(targets()):
        stacks = [parts[i] for parts in chunks] or [np.zeros((0, *target.shape), target.dtype)]
        whole, start = stacks[0] if len(stacks) == 1 else np.concatenate(stacks), 0
        row = []
        for source in sources:
            size = math.prod(source.shape)
            ends = [(start + k * size, start + (k + 1) * size) for k in range(_parts(source))]
            row.append([np.reshape(whole[a:b], source.shape + target.shape) for a, b in ends])
            start = ends[-1][1]
        blocks.append(row)
    return blocks


def by_columns(
    product: Callable[[Parts, int | None], tuple[Any, Parts]], x: object, chunk: int
) -> tuple[Any, Any]:
    """The value and the Jacobian, where `product` gives the value and pushes tangents forward."""
    inputs = Leaves.of(x)
    values: list[Any] = []

    def pushed(seeds: Parts, size: int | None) -> Parts:
        value, parts = product(seeds, size)
        values[:] = values or [value]
        return parts

    if not coordinates(inputs.specs):
        pushed([None] * len(inputs.specs), None)
    found = _responses(pushed, inputs.specs, lambda: Leaves.of(values[0]).specs, chunk)
    blocks = [
        [
            _outputs_first(_combined(parts), len(spec.shape))
            for parts, spec in zip(row, inputs.specs, strict=True)
        ]
        for row in found
    ]
    return values[0], _nested(blocks, values[0], inputs)


def by_rows(product: Product, value: object, x: object, chunk: int) -> object:
    """The Jacobian, where `product` pulls cotangents back."""
    inputs, outputs = Leaves.of(x), Leaves.of(value).specs
    check_size(coordinates(outputs), coordinates(inputs.specs))
    found = _responses(product, outputs, lambda: inputs.specs, chunk)
    blocks = [[_combined(row[i], conjugate=True) for row in found] for i in range(len(outputs))]
    return _nested(blocks, value, inputs)


def _combined(parts: list[Any], conjugate: bool = False) -> Any:
    """One block, from the responses to real and to imaginary seeds."""
    if len(parts) == 1:
        return parts[0]
    real, imaginary = parts
    if real.dtype.kind != "c":
        return real + 1j * imaginary
    sizes = np.abs(real) + np.abs(imaginary)
    scale = np.max(np.where(np.isfinite(sizes), sizes, 0), initial=0)
    tolerance = max(1e-6, 1e3 * float(np.finfo(real.dtype).eps))
    if np.any(np.abs(imaginary - 1j * real) > tolerance * scale):
        raise ArgumentError(
            "this function from complex to complex values is not holomorphic, so it has no complex "
            "Jacobian. Differentiate its real and imaginary parts, or use gr.jvp or gr.vjp."
        )
    return np.conjugate(real) if conjugate else real


def _outputs_first(block: Array, input_ndim: int) -> Array:
    return np.transpose(block, (*range(input_ndim, block.ndim), *range(input_ndim)))


def _nested(blocks: list[list[Any]], value: object, inputs: Leaves) -> object:
    """The output's container, holding the input's container for each of its numbers."""
    leaves, structure = flatten_data(value)
    outer, matrices = _matrices_apart(structure)
    inner, given = _matrices_apart(inputs.structure)
    rows = iter(blocks)
    results: list[Any] = []
    for leaf, matrix in zip(leaves, matrices, strict=True):
        if is_inexact(leaf):
            row = next(rows)
        elif is_number(leaf) and np.result_type(leaf).kind != "b":  # as the 0 in [y[1], 0]
            row = [np.zeros(shape_of(leaf) + spec.shape, spec.dtype) for spec in inputs.specs]
        else:
            results.append(None)
            continue
        parts: list[Any] = [None] * len(given)
        for i, block, x in zip(inputs.positions, row, inputs.values, strict=True):
            parts[i] = _with_matrices(_finished(block, x), matrix, given[i])
        results.append(inner.build(parts))
    return outer.build(results)


def _matrices_apart(structure: Structure) -> tuple[Structure, list[Structure | None]]:
    """A structure in which sparse matrices are leaves, and for each leaf the matrix that it is."""
    if structure.kind is None or isinstance(structure.form, SparseForm):
        return LEAF, [None if structure.kind is None else structure]
    apart = list(map(_matrices_apart, structure.children))
    children = tuple(child for child, _ in apart)
    return structure._replace(children=children), [each for _, some in apart for each in some]


def _with_matrices(block: Array, output: Any, argument: Any) -> object:
    """A block that has an axis of a sparse matrix's entries. It is dense if it has other axes."""
    if block.ndim == 1 and (output or argument):
        return (output or argument).build([block])
    if argument:
        block = argument.form.spread(argument.static, block, block.ndim - 1)
    return output.form.spread(output.static, block, 0) if output else block


def _finished(block: Array, x: Array) -> Array:
    """In the argument's precision, and a float where both it and the output are scalars."""
    dtype = np.result_type(x.dtype, np.complex64) if block.dtype.kind == "c" else x.dtype
    block = block if block.dtype == dtype else block.astype(dtype)
    return fresh(block, block if block.shape else x)


def gradient_of(functional: Product, specs: list[Spec]) -> Parts:
    """The vector whose inner product is a real linear `functional`, by a call per element."""
    found = _responses(functional, specs, lambda: [Spec((), np.dtype(float))], chunk=1)
    return [
        _combined(parts).astype(spec.dtype) for parts, spec in zip(found[0], specs, strict=True)
    ]
