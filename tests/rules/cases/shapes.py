import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from support import if_numpy

from . import case, values


def each(function, *calls):
    """One case for several calls, each given by the arguments after the array."""
    return lambda x: [function(x, *arguments) for arguments in calls]


def padded(mode, **options):
    return lambda x: (
        np.pad(x, ((1, 2), (2, 0)), mode, **options),
        np.pad(x[0], (7, 8), mode, **options),
    )


def written(function, *calls):
    def f(x, v):
        results = [x * v[0] for _ in calls]
        for result, arguments in zip(results, calls, strict=True):
            function(result.T, *arguments(v))
        return results

    return case(function, f, values(3, 4), values(3))


def filled(x):
    results = [
        np.zeros_like(x),
        np.ones_like(x, shape=(2, 2)),
        np.zeros(3, x.dtype, like=x),
        np.eye(2, dtype=x.dtype, like=x),
        np.full(2, x[1], like=x),
        np.full_like(x, 2),
        np.full_like(x, x, shape=(2, 3)),
    ]
    for result in results:
        result[0] = x[0] * x[2]
    return results


MASK = np.arange(12).reshape(4, 3) % 5 < 3
BLOCK, MATRIX, VECTOR, SCALAR = values(2, 3, 4), values(3, 4), values(3), values()

CASES = [
    case(np.reshape, each(np.reshape, [-1], [(4, -1), "F"], [(2, 6), "A"]), MATRIX),
    case(
        (np.ravel, np.copy),
        lambda x: [np.ravel(x.transpose(1, 2, 0)[::-1], order) for order in "CFAK"],
        BLOCK,
    ),
    case(
        (np.transpose, np.swapaxes, np.moveaxis, np.rollaxis),
        lambda x: (
            np.transpose(x, (1, -1, 0)),
            np.swapaxes(x, 0, -1),
            np.moveaxis(x, (0, 1), (-1, 0)),
            np.rollaxis(x, 2, 1),
        ),
        BLOCK,
    ),
    case(
        (np.matrix_transpose, np.linalg.matrix_transpose, np.squeeze, np.expand_dims),
        lambda x: (
            np.matrix_transpose(x),
            np.linalg.matrix_transpose(x),
            np.squeeze(x[:1, :, :1], -1),
            np.expand_dims(x, (0, -1)),
        ),
        BLOCK,
    ),
    case(
        (np.atleast_1d, np.atleast_2d, np.atleast_3d),
        lambda x, s: (np.atleast_1d(s), np.atleast_2d(x, s, 1.0), np.atleast_3d(x)),
        VECTOR,
        SCALAR,
    ),
    case(
        (np.broadcast_to, np.broadcast_arrays, np.meshgrid),
        lambda x, y: (
            np.broadcast_to(x, (2, 3)),
            np.broadcast_arrays(x, y[:, None], 2.0),
            np.meshgrid(x, y),
            np.meshgrid(x, y, indexing="ij", sparse=True),
        ),
        VECTOR,
        values(2),
    ),
    case(
        (np.flip, np.fliplr, np.flipud, np.rot90),
        lambda x: (np.flip(x), np.fliplr(x), np.flipud(x), np.rot90(x), np.rot90(x, 3, (2, 0))),
        BLOCK,
    ),
    case(np.roll, each(np.roll, [5], [(1, -2), (0, 1)], [1, -1]), MATRIX),
    case(
        (np.diagonal, np.linalg.diagonal),
        lambda x: (np.diagonal(x), np.diagonal(x, -1, 2, 0), np.linalg.diagonal(x, offset=2)),
        BLOCK,
    ),
    case(
        (np.diag, np.diagflat),
        lambda x: (np.diag(x, 1), np.diag(x[0]), np.diag(x[1], -2), np.diagflat(x[:2, :2], 1)),
        MATRIX,
    ),
    case((np.tril, np.triu), lambda x: (np.tril(x, -1), np.triu(x, 1), np.triu(x[0, 0])), BLOCK),
    case(
        sliding_window_view,
        each(sliding_window_view, [(2, 3)], [2, 0], [(2, 2), (1, 1)]),
        MATRIX,
    ),
    case(np.tile, each(np.tile, [2], [(2, 1, 2)], [0]), values(2, 3)),
    case(np.repeat, each(np.repeat, [2], [3, 0], [[2, 0, 1], -1]), values(2, 3)),
    case(np.resize, each(np.resize, [4], [(3, 5)]), values(2, 3)),
    case(np.trim_zeros, lambda x: np.trim_zeros(np.pad(x, (2, 1))), VECTOR),
    case(
        np.pad,
        lambda x, c: (np.pad(x, 1), np.pad(x * c, ((0, 1), (2, 1)), constant_values=(c, 2))),
        values(2, 3),
        SCALAR,
    ),
    case(
        np.pad,
        lambda x, c: np.pad(x * c, ((0, 1), (2, 3)), "linear_ramp", end_values=(2, c)),
        values(2, 3),
        SCALAR,
    ),
    *[case(np.pad, padded(mode), MATRIX) for mode in ("edge", "wrap", "reflect")],
    case(np.pad, padded("symmetric", reflect_type="odd"), MATRIX),
    case(np.pad, padded("mean", stat_length=(2, 3)), MATRIX),
    case(np.pad, padded("maximum"), MATRIX, complex=False),
    case(
        (np.stack, np.concatenate, np.append),
        lambda x, y: (
            np.stack([x, y, [1, x[0], 2]], -1),
            np.concatenate([x, y], dtype=complex),
            np.concatenate([x[None], y[0], 2.0], None),
            np.append(x, y[1]),
        ),
        VECTOR,
        VECTOR,
    ),
    case(
        (np.hstack, np.vstack, np.dstack, np.column_stack, np.block),
        lambda a, x: (
            np.hstack([x, x[0]]),
            np.vstack([a.T, x]),
            np.dstack([x, x]),
            np.column_stack([a, x]),
            np.block([[a, x[:, None]], [x, x[0], 1]]),
        ),
        MATRIX,
        VECTOR,
    ),
    case(
        (np.insert, np.delete),
        lambda a, x: (
            np.insert(a, -1, x, 1),
            np.insert(a, [5, 0, 5], x),
            np.delete(a, -1, 0),
            np.delete(a, [0, 2], 1),
        ),
        MATRIX,
        VECTOR,
    ),
    case(
        (np.split, np.array_split, np.hsplit, np.vsplit, np.dsplit),
        lambda x: (
            np.split(x, [1], -1),
            np.array_split(x, 2, 1),
            np.hsplit(x, [2]),
            np.vsplit(x, 2),
            np.dsplit(x, 2),
        ),
        values(2, 3, 2),
    ),
    *if_numpy((2, 1), lambda: [case(np.unstack, lambda x: np.unstack(x, axis=2), values(2, 3, 2))]),
    case(
        np.take,
        each(np.take, [5], [[[0, 0], [-1, 2]], 1], [[7, -5], 0, None, "wrap"]),
        MATRIX,
    ),
    case(
        np.take_along_axis,
        lambda x: np.take_along_axis(x, np.argsort(x.real, 0)[[0, 0, 2]], 0),
        MATRIX,
    ),
    case(
        (np.compress, np.extract),
        lambda x: (np.compress([0, 1, 1], x, 1), np.extract(x.real > 0, x)),
        MATRIX,
    ),
    case(
        (np.apply_along_axis, np.apply_over_axes),
        lambda x: (
            np.apply_along_axis(lambda v, c: c * v[:, None] * v, 0, x, 2),
            np.apply_over_axes(np.sum, x, (0, -1)),
        ),
        values(2, 3),
    ),
    case(np.ix_, lambda x: np.ix_(x, x[1:]), VECTOR),
    case(np.astype, lambda x: (x.astype(complex), x * x.real.astype(int)), VECTOR),
    case((np.full_like, np.full), filled, VECTOR),
    case(
        np.linspace,
        lambda a, b: (np.linspace(a, b, 4, axis=1), np.linspace(1, b, 3, False, True)),
        VECTOR,
        SCALAR,
    ),
    case(
        (np.logspace, np.geomspace),
        lambda a, b: (np.logspace(0.5, b, 3, base=a), np.geomspace(-a, -b, 4, axis=-1)),
        values(2, low=0.5),
        values(low=0.5),
    ),
    case(
        (np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray, np.require),
        lambda x: (
            np.array([x[0, 0], 2], ndmin=2, like=x),
            np.asarray(x, like=x),
            np.asanyarray(x[0, 1], like=x),
            np.ascontiguousarray(x.T, like=x),
            np.asfortranarray(x, like=x).ravel("K"),
            np.require(x, None, "FW", like=x),
        ),
        values(2, 3),
    ),
    case(
        (np.arange, np.fromiter, np.fromfunction),
        lambda x: (
            np.arange(x[0], x[0] + 3.5 * x[1], x[1], like=x),
            np.fromiter((v * v for v in x), x.dtype, like=x),
            np.fromfunction(lambda i, j: i * x + j, (3, 2), like=x),
        ),
        values(2, low=0.5),
        complex=False,
    ),
    written(np.copyto, lambda v: [v], lambda v: [v[0], "same_kind", MASK]),
    written(np.put, lambda v: [[0, -1, 5, 0], v], lambda v: [[20, 3], v[1], "clip"]),
    written(
        np.put_along_axis,
        lambda v: [np.array([[0, 3, 3]]), v, 0],
        lambda v: [np.array([[0], [2], [1], [2]]), v[0], -1],
    ),
    written(np.putmask, lambda v: [MASK, v[:2]], lambda v: [MASK, v[0]]),
    written(np.place, lambda v: [MASK, v]),
    written(np.fill_diagonal, lambda v: [v], lambda v: [v[0]], lambda v: [v[:2], True]),
]
