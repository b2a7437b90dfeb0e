"""Programs on arrays. Most are after the evals of GradBench, with synthetic data.

The problems are GradBench's (https://github.com/gradbench/gradbench), but for `phase`, `negbin` and
`cox`. Each builder takes the array module and returns (f, x). Those with loops and branches are in
loop_workloads.py.
"""

import functools

import numpy as np
import scipy.special

import gradrules as gr


def _rng():
    return np.random.default_rng(0)


def _logsumexp(xp, a, axis=None):
    top = xp.max(a, axis=axis, keepdims=True)
    return xp.log(xp.sum(xp.exp(a - top), axis=axis)) + xp.squeeze(top, axis)


def gmm(xp, d, k, n=1000):
    """A Gaussian mixture with full covariances."""
    rng = _rng()
    points, (columns, rows) = rng.normal(size=(n, d)), np.triu_indices(d, 1)

    def f(parameters):
        weights, means, log_diagonals, below = parameters
        factors = xp.exp(log_diagonals)[:, :, None] * np.eye(d)
        if xp is np:
            factors[:, rows, columns] = below
        else:
            factors = factors.at[:, rows, columns].set(below)
        z = (points[None] - means[:, None]) @ factors.transpose(0, 2, 1)
        terms = (weights + log_diagonals.sum(1))[:, None] - 0.5 * xp.sum(z**2, axis=2)
        prior = -0.5 * (xp.sum(xp.exp(log_diagonals) ** 2) + xp.sum(below**2))
        return xp.sum(_logsumexp(xp, terms, 0)) - n * _logsumexp(xp, weights) + prior

    start = rng.normal(size=k), rng.random((k, d)), rng.normal(size=(k, d))
    return f, (*start, rng.normal(size=(k, len(rows))))


def llsq(xp, n, m=128):
    """A polynomial fit to a step. Both sides compute the powers when they trace."""

    def f(x):
        t = np.linspace(-1, 1, n)
        return 0.5 * xp.sum((np.sign(t) - t[:, None] ** np.arange(m) @ x) ** 2)

    return f, _rng().random(m)


def lse(xp, n):
    def f(x):
        top = xp.max(x)
        return top + xp.log(xp.sum(xp.exp(x - top)))

    return f, _rng().uniform(-100, 100, n)


def det(xp, n):
    """A determinant by recursion over its minors."""

    def minor(a, row, columns):
        if len(columns) == 1:
            return a[row, columns[0]]
        total = 0.0
        for i, column in enumerate(columns):
            term = a[row, column] * minor(a, row + 1, columns[:i] + columns[i + 1 :])
            total = total - term if i % 2 else total + term
        return total

    return lambda a: minor(a, 0, tuple(range(n))), _rng().uniform(-1, 1, (n, n))


def ode_step(xp, x, y, h):
    def rate(y):
        return xp.concatenate([x[:1], x[1:] * y[:-1]])

    k1 = rate(y)
    k2 = rate(y + h * k1 / 2)
    k3 = rate(y + h * k2 / 2)
    return y + h * (k1 + 2 * k2 + 2 * k3 + rate(y + h * k3)) / 6


def ode(xp, n, steps):
    def f(x):
        y = xp.zeros(n)
        for _ in range(steps):
            y = ode_step(xp, x, y, 2 / steps)
        return xp.sum(y)

    return f, _rng().random(n)


def kmeans(xp, k, n, d):
    points = _rng().random((n, d))

    def f(centres):
        return xp.sum(xp.min(xp.sum((points[:, None] - centres[None]) ** 2, axis=2), axis=1))

    return f, points[:k] + 0.01


def reproject(xp, camera, point, weight, seen):
    turn, v = camera[..., :3], point - camera[..., 3:6]
    angle = xp.sqrt(xp.sum(turn**2, axis=-1, keepdims=True))
    u, cos = turn / angle, xp.cos(angle)
    along = xp.sum(u * v, axis=-1, keepdims=True)
    v = v * cos + xp.cross(u, v) * xp.sin(angle) + u * along * (1 - cos)
    p = v[..., :2] / v[..., 2:]
    r2 = xp.sum(p**2, axis=-1, keepdims=True)
    p = p * (1 + camera[..., 9:10] * r2 + camera[..., 10:] * r2**2) * camera[..., 6:7]
    return weight[..., None] * (p + camera[..., 7:9] - seen)


def ba(xp, n=49, m=7776, p=31843):
    """The residuals of a bundle adjustment, with n cameras, m points and p observations."""
    rng = _rng()
    usual = np.array([-0.7, -1.1, -0.8, 35, 40, 54, 420, 6, -8, 0.09, 0.003])
    cameras, seen = usual * rng.uniform(0.95, 1.05, (n, 11)), rng.uniform(200, 800, (p, 2))
    which_camera, which_point = np.arange(p) % n, np.arange(p) % m

    def gathered(x):
        return x[0][which_camera], x[1][which_point], x[2]

    def f(x):
        return xp.concatenate([reproject(xp, *gathered(x), seen).ravel(), 1 - x[2] ** 2])

    f.gathered, f.seen = gathered, seen
    return f, (cameras, rng.uniform(0, 7, (m, 3)), rng.random(p))


def ht(xp, vertices, n):
    """The residuals of a hand with 22 bones, whose skin is matched to n points."""
    rng = _rng()
    parents = [-1, *[j and 4 * i + j for i in range(5) for j in range(4)], 0]
    rest, inverse = np.tile(np.eye(4), (2, 22, 1, 1))
    for matrices in (rest, inverse):
        matrices[:, :3] += 0.1 * rng.normal(size=(22, 3, 4))
    base = np.c_[rng.normal(size=(vertices, 3)), np.ones(vertices)]
    weights, points = rng.dirichlet(np.ones(22), vertices), rng.normal(size=(n, 3))
    corners = rng.integers(0, vertices, (1084, 3))[rng.integers(0, 1084, n)]
    about_x, about_z = np.zeros((2, 22, 26))  # which angle turns which bone
    for i in range(5):
        about_x[[4 * i + 2, 4 * i + 3, 4 * i + 4], [6 + 4 * i, 8 + 4 * i, 9 + 4 * i]] = 1
        about_z[4 * i + 2, 7 + 4 * i] = 1

    def f(theta, places):
        a, c = about_x @ theta, about_z @ theta
        ca, sa, cc, sc, o = xp.cos(a), xp.sin(a), xp.cos(c), xp.sin(c), np.zeros(22)
        turn = [cc, -sc * ca, sc * sa, o, sc, cc * ca, -cc * sa, o, o, sa, ca, o, o, o, o, o + 1]
        relative, absolute = rest @ xp.stack(turn, 1).reshape(22, 4, 4), []
        for i, parent in enumerate(parents):
            absolute.append(relative[i] if parent < 0 else absolute[parent] @ relative[i])
        moves = (xp.stack(absolute) @ inverse)[:, :3].reshape(22, 12)
        skin = xp.sum((weights @ moves).reshape(-1, 3, 4) * base[:, None], axis=2)
        angle = xp.linalg.norm(theta[:3])
        u, cos = theta[:3] / angle, xp.cos(angle)
        whole = cos * np.eye(3) + xp.sin(angle) * xp.cross(np.eye(3), u)
        v = skin @ (whole + (1 - cos) * xp.outer(u, u)).T + theta[3:6]
        p, q = places[:, :1], places[:, 1:]
        return points - (
            p * v[corners[:, 0]] + q * v[corners[:, 1]] + (1 - p - q) * v[corners[:, 2]]
        )

    return f, (rng.normal(size=26), rng.random((n, 2)) / 2)


def phase(xp, n=128):
    """Phase retrieval from four masked diffraction patterns."""
    rng = _rng()
    masks = np.exp(2j * np.pi * rng.random((4, n, n)))
    seen = np.abs(np.fft.fft2(masks * np.exp(1j * rng.normal(size=(n, n))), norm="ortho"))

    def f(x):
        field = xp.fft.fft2(masks * (x[0] * xp.exp(1j * x[1])), norm="ortho")
        return xp.sum((xp.abs(field) - seen) ** 2)

    return f, rng.uniform(0.5, 1.5, (2, n, n))


def negbin(xp, gammaln=scipy.special.gammaln, n=20000, d=10):
    """A negative binomial regression."""
    rng = _rng()
    features, y = rng.normal(size=(n, d)), rng.negative_binomial(3, 0.4, n).astype(float)
    constant = scipy.special.gammaln(y + 1)

    def f(x):
        mean, k = xp.exp(features @ x[1:]), xp.exp(x[0])
        ways = gammaln(y + k) - gammaln(k) - constant
        return -xp.sum(ways + k * xp.log(k / (k + mean)) + y * xp.log(mean / (k + mean)))

    return f, 0.2 * rng.normal(size=d + 1)


def cox(xp, n=20000, d=10):
    """The partial likelihood of proportional hazards."""
    rng = _rng()
    features, times = rng.normal(size=(n, d)), rng.exponential(size=n)
    events = (rng.random(n) < 0.7) * 1.0

    def f(beta):
        order = np.argsort(-times)
        risks = (features @ beta)[order]
        return -xp.sum(events[order] * (risks - xp.log(xp.cumsum(xp.exp(risks)))))

    return f, 0.2 * rng.normal(size=d)


def newton_step(f, gradient=gr.gradient, jvp=gr.jvp):
    """For a diagonal Hessian."""

    def step(x):
        slope, curvature = jvp(gradient(f), (x,), (np.ones(x.shape),))
        return slope / curvature

    return step


def blocks(f):
    """The nonzeros of the bundle adjustment's Jacobian, from two pullbacks."""

    def found(x):
        out, pullback = gr.vjp(lambda *args: reproject(np, *args, f.seen), *f.gathered(x))
        rows = [pullback(np.broadcast_to(unit, out.shape)) for unit in np.eye(2)]
        in_weights = gr.gradient(lambda w: np.sum(1 - w**2))(x[2])
        return [np.stack(part, axis=1) for part in zip(*rows, strict=True)], in_weights

    return found


def sparse_jacobian(f):
    return gr.jacobian(f, backend=gr.Sparse())


def hand_jacobian(f, jacobian=gr.jacobian, jvp=gr.jvp):
    def found(x):
        theta, places = x
        seeds = [np.tile(unit, (len(places), 1)) for unit in np.eye(2)]
        in_places = [jvp(lambda u: f(theta, u), (places,), (seed,))[1] for seed in seeds]
        return jacobian(lambda t: f(t, places))(theta), in_places

    return found


def _case(builder, operator=gr.value_and_gradient, **sizes):
    return functools.partial(builder, **sizes), operator


EVALS = {
    "gmm_s": _case(gmm, d=2, k=5),
    "gmm_m": _case(gmm, d=10, k=25),
    "gmm_l": _case(gmm, d=64, k=100),
    "ba_s": _case(ba, blocks),
    "ba_l": _case(ba, blocks, n=161, m=48126, p=182072),
    "ba_sparse": _case(ba, sparse_jacobian),
    "ht_s": _case(ht, hand_jacobian, vertices=544, n=100),
    "ht_l": _case(ht, hand_jacobian, vertices=10000, n=6400),
    "kmeans_s": _case(kmeans, newton_step, k=10, n=1000, d=8),
    "kmeans_l": _case(kmeans, newton_step, k=100, n=10000, d=16),
    "llsq_s": _case(llsq, n=16),
    "llsq_l": _case(llsq, n=16392),
    "lse_s": _case(lse, n=2500),
    "lse_l": _case(lse, n=1280000),
    "det_s": _case(det, n=5),
    "det_m": _case(det, n=7),
    "ode_s": _case(ode, n=1000, steps=10),
    "ode_m": _case(ode, n=10000, steps=100),
    "phase": _case(phase),
    "negbin": _case(negbin),
    "cox": _case(cox),
}
