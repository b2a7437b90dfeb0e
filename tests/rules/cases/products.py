import numpy as np
from numpy.polynomial import polynomial as P
from support import if_numpy

from . import case, positive, values

F = np.fft
GRID = np.array([0.0, 0.4, 1.0, 1.3, 2.1])
NORMS = (None, "ortho", "forward")
MODES = ("full", "same", "valid")


def einsums(a, b, c, s, v):
    return [
        np.einsum("ij,jk", a, b),
        np.einsum("ij, jk, kl -> li", a, b, c),
        np.einsum("ij,ij->i", a, a),
        np.einsum("i,j", v, a[0]),
        np.einsum("ba", a),
        np.einsum("aB,Bc->", a, b, optimize=True),
        np.einsum("ii", c),
        np.einsum("ii->i", c),
        np.einsum("iji->ji", s[:, :, :2]),
        np.einsum("j,j->", v, v[:1]),
        np.einsum(",i", v[0], v),
    ]


def stacked_einsums(a, b, c, s, v):
    return [
        np.einsum("...ij,...jk", s, c),
        np.einsum("...j,...j->...", s, b),
        np.einsum("b...,b...->...b", s[:, :1], s),
        np.einsum("bij,bkj->bik", s, s, order="F"),
        np.einsum("ij,jk->ik", a[:, :1], b),
        np.einsum(a, [0, 1], b, [1, 30]),
        np.einsum(s, [..., 2], c, [2, 2], [2, ...]),
        np.einsum("ij,kl,jk,j,bjl->bi", a, c, b, v, s),
        np.einsum("ij,j", a[:, :0], v[:0]),
        np.einsum("i,i", v, [1, 2, 3], dtype=complex),
    ]


def written_through_einsum(c, v):
    c = c * v[0]
    np.einsum("ii->i", c)[1:] *= v
    np.einsum("ij->ji", c)[0, 1:] += v
    return c


def lengths(transform):
    return lambda x: [
        transform(x),
        transform(x, axis=0),
        *[transform(x, n, -1, norm) for n, norm in zip((3, 8, 11), NORMS, strict=True)],
    ]


def shapes(many, two):
    return lambda x: [
        many(x),
        many(x, (5, 2), (2, 0), "ortho"),
        many(x, (-1,), (1,)),
        two(x),
        two(x, (2, 5), norm="forward"),
    ]


def slides(f):
    return lambda a, v: [f(*pair, mode) for mode in MODES for pair in ((a, v), (v, a), (a, v[1:]))]


def gradients(f, x, h):
    x = GRID + 0.05 * x
    return [
        np.gradient(f),
        np.gradient(f, h, edge_order=2),
        np.gradient(f, h, x),
        np.gradient(f, x, axis=-1, edge_order=2),
        np.gradient(f, [0, 2, 4], GRID),
    ]


def interpolations(x, xp, fp, edge):
    # NumPy looks for tracked values only in x, xp and fp.
    xp, fp = GRID + 0.05 * xp, fp + edge
    return [
        np.interp(x, xp, fp),
        np.interp(x, xp, fp, edge, right=2 * edge),
        np.interp(x, xp, fp, period=1.7 + 0.01 * np.real(edge)),
        np.interp(x[0, 0], GRID, [1, 4, 2, 0, 3]),
        np.interp(0.7, xp[:1], fp[:1]),
    ]


def fits(x, y, w):
    return [
        np.polyfit(x, y, 2),
        np.polyfit(x, y[:, 0], 1, w=w, cov=True),
        np.polyfit(x, y, 1, w=w, cov="unscaled"),
        np.polyfit(x, y, 2, full=True)[:4],
    ]


EINSUM = (values(2, 3), values(3, 4), values(4, 4), values(2, 3, 4), values(3))
CASES = [
    case(
        (np.matmul, np.linalg.matmul),
        lambda s, m, v: [
            *(s @ m, m.T @ s[0].T, s @ v, v @ m, m.T @ v, v @ v, v[:3] @ s),
            np.matmul(s, m, axes=[(2, 1), (1, 0), (0, 2)]),
            np.matmul(s, v, axes=[(0, 2), 0, 0]),
            np.linalg.matmul(s[:1], np.stack([m, m])),
        ],
        *(values(2, 3, 4), values(4, 3), values(4)),
    ),
    *if_numpy(
        (2, 2),
        lambda: [
            case(
                (np.matvec, np.vecmat),
                lambda s, m: [
                    *(
                        np.matvec(s, m[0]),
                        np.matvec(s, m),
                        np.vecmat(m[0, 1:], s),
                        np.vecmat(m[:, 1:], s),
                    ),
                    np.matvec(s, m.T, axes=[(1, 2), 0, 0]),
                    np.vecmat(m, s, axes=[1, (2, 1), 0]),
                ],
                *(values(2, 3, 4), values(2, 4)),
            )
        ],
    ),
    case(
        (np.vecdot, np.linalg.vecdot, np.vdot),
        lambda a, b: [
            *(np.vecdot(a, b[0]), np.vecdot(a[0], b[0]), np.vdot(a, b.T), np.vdot(a[0, 0], 2)),
            np.vecdot(a, b, axis=0, keepdims=True),
            np.vecdot(a, b.T, axes=[0, 1], keepdims=True),
            np.linalg.vecdot(a, b[:, 0], axis=0),
        ],
        *(values(2, 3), values(2, 3)),
    ),
    case(
        (np.dot, np.inner),
        lambda s, m, v: [
            *(np.dot(s, m), np.dot(v, v), np.dot(v[:3], s), np.dot(m, s), np.dot(2.0, m)),
            *(np.inner(s, s), np.inner(v, m.T), np.inner(v, v), np.inner(v[0], m)),
        ],
        *(values(2, 3, 4), values(4, 3), values(4)),
    ),
    case(
        (np.outer, np.linalg.outer, np.kron),
        lambda m, v: [
            *(np.outer(m, v), np.outer(v[0], [1, v[1]]), np.linalg.outer(v, m[0])),
            *(np.kron(m, m.T), np.kron(v, m), np.kron(m, v), np.kron(v[0], m)),
        ],
        *(values(2, 3), values(2)),
    ),
    case(
        (np.tensordot, np.linalg.tensordot),
        lambda s, m: [
            *(np.tensordot(s, m), np.tensordot(m, m), np.tensordot(m[0], m, 0)),
            *(np.tensordot(m, s, ([-1, 0], [2, 1])), np.linalg.tensordot(s, m, axes=(1, 0))),
        ],
        *(values(2, 3, 4), values(3, 4)),
    ),
    case(
        (np.cross, np.linalg.cross),
        lambda m, v: [
            *(np.cross(m, v), np.cross(v, m[0]), np.cross(m.T, v, axisa=0, axisc=0)),
            np.linalg.cross(m.T, v[:, None], axis=0),
        ],
        *(values(2, 3), values(3)),
    ),
    case(
        (np.trace, np.linalg.trace),
        lambda s: [
            *(np.trace(s), np.trace(s[0]), np.trace(s, -1, 2, 1, complex), np.trace(s, 9)),
            np.linalg.trace(s, offset=1),
        ],
        values(2, 3, 4),
    ),
    case(
        np.linalg.multi_dot,
        lambda a, b, v: [
            np.linalg.multi_dot(chain)
            for chain in ([a, b], [a, b, b.T, a.T], [v, b, b.T, v], [a, b, b.T, v], [v, b, b.T])
        ],
        *(values(2, 3), values(3, 4), values(3)),
    ),
    case(
        np.linalg.matrix_power,
        lambda s: [np.linalg.matrix_power(0.3 * s + np.eye(2), n) for n in (0, 1, 2, 5, -3)],
        values(2, 2, 2, low=-1, high=1),
    ),
    case(np.einsum, einsums, *EINSUM),
    case(np.einsum, stacked_einsums, *EINSUM),
    case(np.einsum, written_through_einsum, values(3, 3), values(2)),
    *[case(f, lengths(f), values(3, 4)) for f in (F.fft, F.ifft, F.irfft, F.hfft)],
    *[case(f, lengths(f), values(3, 4), complex=False) for f in (F.rfft, F.ihfft)],
    *[
        case(pair, shapes(*pair), values(2, 3, 4), complex=pair[0] is not F.rfftn)
        for pair in ((F.fftn, F.fft2), (F.ifftn, F.ifft2), (F.rfftn, F.rfft2), (F.irfftn, F.irfft2))
    ],
    case(
        (F.fftshift, F.ifftshift),
        lambda x: [f(x, axes) for f in (F.fftshift, F.ifftshift) for axes in (None, 0, (-1,))],
        values(3, 4),
    ),
    case(
        (np.diff, np.ediff1d),
        lambda m, s: [
            *(np.diff(m), np.diff(m, 2, 0), np.diff(m, 0), np.diff(m, 5), np.diff(m, prepend=0)),
            np.diff(m, axis=0, prepend=s, append=m[:1] * s),
            *(np.ediff1d(m), np.ediff1d(m, s, [1, s]), np.ediff1d(s, to_begin=2)),
        ],
        *(values(3, 4), values()),
    ),
    case(np.gradient, gradients, values(3, 5), values(5, real=True), positive(real=True)),
    case(
        np.trapezoid,
        lambda y, x, h: [
            *(np.trapezoid(y), np.trapezoid(y, dx=h, axis=0), np.trapezoid(y, x)),
            *(np.trapezoid(y, x[:, 0], axis=0), np.trapezoid([1, 2, 4], x[0])),
        ],
        *(values(2, 3), values(2, 3), values()),
    ),
    case(
        np.interp,
        interpolations,
        *(values(2, 4, low=-1, high=3, real=True), values(5, real=True), values(5), values()),
    ),
    case(
        np.unwrap,
        lambda p, t: [np.unwrap(p), np.unwrap(p, 5.0, 0), np.unwrap(p + t, period=t)],
        *(values(3, 4, low=-9, high=9), positive()),
        complex=False,
    ),
    case(np.convolve, slides(np.convolve), values(6), values(4)),
    case(np.correlate, slides(np.correlate), values(6), values(4)),
    case(
        (np.polyval, np.vander),
        lambda p, x: [
            *(np.polyval(p, x), np.polyval(p, 0.0), np.polyval([1, x[0, 1]], x[0, 0])),
            *(np.polyval(x, p[:2]), np.poly1d([1.0, 2.0, 3.0])(x)),
            *(np.vander(p), np.vander(p, 4, True), np.vander(p, 1), np.vander(p, 0)),
        ],
        *(values(3), values(3, 2)),
    ),
    case(
        (np.polyadd, np.polysub, np.polymul),
        lambda a, b: [
            *(np.polyadd(a, b), np.polysub(b, a), np.polyadd(a, 1), np.polymul(a, b)),
            np.polymul([0, 1, 2], b),
        ],
        *(values(5), positive(3)),
    ),
    case(
        np.polydiv,
        lambda a, b: [np.polydiv(a, b), np.polydiv(b, a), np.polydiv(a, b[0])],
        *(positive(5), positive(3)),
        single=False,  # there the length of NumPy's remainder depends on rounding
    ),
    case(
        (np.polyder, np.polyint),
        lambda p, k: [
            *(np.polyder(p), np.polyder(p, 2), np.polyder(p, 5)),
            *(np.polyint(p), np.polyint(p * k[0], 2, k), np.polyint(p, 2, p[0])),
        ],
        *(values(4), values(2)),
    ),
    case(
        np.poly,
        lambda z, m: [
            np.poly(z),
            np.poly(np.stack([z[0] + 1j, np.conj(z[0] + 1j)])),
            np.poly(m + m.T),
        ],
        *(values(3), values(2, 2)),
    ),
    case(
        np.roots,
        lambda p: [
            np.sort(np.roots(0.1 * p + [1, 0, -7, 6])),
            np.sum(np.exp(np.roots(0.1 * p + [1, 0, 1, 3]))),
        ],
        values(4),
    ),
    case(np.polyfit, fits, values(6), values(6, 2), positive(6), complex=False),
]
if type(P.polyval2d) is type(np.sum):  # older ones do not dispatch
    CASES.append(
        case(
            (P.polyval2d, P.polygrid2d),
            lambda x, y, c: [
                *(P.polyval2d(x, y, c), P.polyval2d(x[0], 0.5, c[..., 0])),
                *(P.polygrid2d(x, y[:1], c), P.polygrid2d(0.5, y, c[:1, :, 0])),
            ],
            *(values(2), values(2), values(3, 2, 2)),
        )
    )
if hasattr(P, "polyvalnd"):
    CASES.append(case(P.polyvalnd, lambda x, c: P.polyvalnd(x, c), values(3, 2), values(2, 3, 2)))
