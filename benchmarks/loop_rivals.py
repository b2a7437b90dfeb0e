"""The workloads of loops as JAX would have them written, and in C++ for Enzyme."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from loop_workloads import lstm_step

jax.config.update("jax_enable_x64", True)


def _forward(f):
    """`while_loop` has no reverse mode."""
    return lambda x: jax.jacfwd(lambda x: (f(x),) * 2, has_aux=True)(x)[::-1]


def nbody(ours):
    def f(x):
        r2 = jnp.sum((x[:, None] - x[None]) ** 2, axis=2) + 100 * np.eye(len(x))
        s = 1 / r2**3
        return jnp.sum(jnp.where(r2 < 6.25, 2 * (s * s - s), 0))

    return jax.value_and_grad(f)


def newton(ours):
    def one(m):
        def body(s):
            change = (s[0] - 0.7 * jnp.sin(s[0]) - m) / (1 - 0.7 * jnp.cos(s[0]))
            return s[0] - change, change

        return jnp.cos(lax.while_loop(lambda s: abs(s[1]) >= 1e-10, body, (m, 1.0))[0])

    def f(M):
        y, dy = jax.jvp(jax.vmap(one), (M,), (jnp.ones_like(M),))
        return y.sum(), dy

    return f


def stencil(ours):
    def step(u, _):
        c, around = u[1:-1, 1:-1], u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return u.at[1:-1, 1:-1].set(c + 0.2 * (around - 4 * c) - 0.01 * c * c), None

    return jax.value_and_grad(lambda u: jnp.sum(lax.scan(step, u, length=20)[0] ** 2))


def _stochastic(p):
    return [jnp.exp(a) / jnp.sum(jnp.exp(a), axis=1, keepdims=True) for a in p]


def hmm(ours):
    def f(p):
        A, B = _stochastic(p)

        def step(alpha, b):
            alpha = (alpha @ A) * b
            return alpha / alpha.sum(), alpha.sum()

        return jnp.log(lax.scan(step, np.ones(4) / 4, B.T[ours.data])[1]).sum()

    return jax.value_and_grad(f)


def lstm(ours):
    seq, start = ours.data

    def f(p):
        state = list(zip(start[::2], start[1::2], strict=True))
        terms = lax.scan(lambda s, ab: lstm_step(jnp, *p, s, *ab), state, (seq[:-1], seq[1:]))[1]
        return -terms.sum() / seq[1:].size

    return jax.value_and_grad(f)


def particle(ours):
    def f(w):
        charges = [jnp.stack([10.0, 10 - w]), np.array([10.0, 0.0])]
        force = jax.grad(lambda x: sum(1 / jnp.sqrt(jnp.sum((x - c) ** 2)) for c in charges))
        x, v = lax.while_loop(
            lambda s: s[0][1] + 0.1 * s[1][1] > 0,
            lambda s: (s[0] + 0.1 * s[1], s[1] - 0.1 * force(s[0])),
            (np.array([0.0, 8.0]), np.array([0.75, 0.0])),
        )
        return (x[0] - x[1] / v[1] * v[0]) ** 2

    return _forward(f)


def saddle(ours):
    def f(point):
        value_and_gradient = jax.value_and_grad(lambda y: jnp.sum(y**2) - jnp.sum(point**2))

        def goes_on(s):
            size = jnp.sqrt(jnp.sum(s[2] ** 2))
            return (size > 1e-5) & (s[3] * size > 1e-5)

        def body(s):
            x, _, g, eta, streak = s
            better = (x - eta * g, *value_and_gradient(x - eta * g))
            is_good = better[1] < s[1]
            streak = jnp.where(is_good, streak + 1, 0)
            eta = jnp.where(is_good, jnp.where(streak == 10, 2 * eta, eta), eta / 2)
            kept = [jnp.where(is_good, new, old) for new, old in zip(better, s, strict=False)]
            return *kept, eta, streak % 10

        start = (np.ones(2), *value_and_gradient(np.ones(2)), 1e-5, 0)
        return -lax.while_loop(goes_on, body, start)[1]

    return _forward(f)


# Without the pragmas Enzyme allocates in each step, and is up to ten times slower.
_CPP = {
    "nbody": """
void f(enzyme::tensor<double>& out, const enzyme::tensor<double, 200, 3>& x) {
    double energy = 0;
    for (int i = 0; i < 200; i++)
        for (int j = i + 1; j < 200; j++) {
            double r2 = 0;
            #pragma unroll
            for (int k = 0; k < 3; k++) r2 += (x[i][k] - x[j][k]) * (x[i][k] - x[j][k]);
            if (r2 < 6.25) {
                double s = 1 / (r2 * r2 * r2);
                energy += 4 * (s * s - s);
            }
        }
    out = energy;
}""",
    "newton": """
void f(enzyme::tensor<double>& out, const enzyme::tensor<double, 1000>& M) {
    double total = 0;
    for (int i = 0; i < 1000; i++) {
        double E = M[i], change;
        do {
            change = (E - 0.7 * __builtin_sin(E) - M[i]) / (1 - 0.7 * __builtin_cos(E));
            E -= change;
        } while (__builtin_fabs(change) >= 1e-10);
        total += __builtin_cos(E);
    }
    out = total;
}""",
    "stencil": """
void f(enzyme::tensor<double>& out, const enzyme::tensor<double, 64, 64>& start) {
    double u[64][64], next[64][64], total = 0;
    for (int i = 0; i < 64; i++) for (int j = 0; j < 64; j++) u[i][j] = start[i][j];
    for (int t = 0; t < 20; t++) {
        for (int i = 1; i < 63; i++)
            for (int j = 1; j < 63; j++) {
                double c = u[i][j], around = u[i - 1][j] + u[i + 1][j] + u[i][j - 1] + u[i][j + 1];
                next[i][j] = c + 0.2 * (around - 4 * c) - 0.01 * c * c;
            }
        for (int i = 1; i < 63; i++) for (int j = 1; j < 63; j++) u[i][j] = next[i][j];
    }
    for (int i = 0; i < 64; i++) for (int j = 0; j < 64; j++) total += u[i][j] * u[i][j];
    out = total;
}""",
    "hmm": """
void f(enzyme::tensor<double>& out, const enzyme::tensor<double, 4, 4>& A,
       const enzyme::tensor<double, 4, 6>& B, const enzyme::tensor<double, 20000>& seen) {
    double alpha[4] = {0.25, 0.25, 0.25, 0.25}, total = 0;
    for (int t = 0; t < 20000; t++) {
        double next[4], c = 0;
        #pragma unroll
        for (int j = 0; j < 4; j++) {
            double sum = 0;
            #pragma unroll
            for (int i = 0; i < 4; i++) sum += alpha[i] * A[i][j];
            c += next[j] = sum * B[j][(int)seen[t]];
        }
        #pragma unroll
        for (int j = 0; j < 4; j++) alpha[j] = next[j] / c;
        total += __builtin_log(c);
    }
    out = total;
}""",
}


def _with_numpy(function):
    jitted = jax.jit(function)
    return lambda x: jax.tree.map(np.asarray, jitted(x))


def in_jax(name, ours):
    return _with_numpy(globals()[name](ours))


def in_enzyme(name, ours):
    """None if there is no C++ for it, or Enzyme is not installed."""
    try:
        from enzyme_ad.jax import cpp_call
    except ImportError:
        return None
    if name not in _CPP:
        return None

    def f(x):
        args = [*_stochastic(x), ours.data.astype(float)] if name == "hmm" else [x]
        shapes = [jax.core.ShapedArray((), jnp.float64)]
        options = ("-target-cpu", "x86-64-v3")
        return cpp_call(*args, out_shapes=shapes, source=_CPP[name], argv=options)[0]

    return _with_numpy(jax.value_and_grad(f))
