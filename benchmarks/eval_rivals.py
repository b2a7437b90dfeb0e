"""The programs of eval_workloads.py in JAX's best form."""

import functools

import eval_workloads as ours
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln

jax.config.update("jax_enable_x64", True)


def _det(n):
    """The same tree of products, one level at a time."""
    levels = [np.arange(n)[None]]
    for m in range(n, 1, -1):
        minors = [np.delete(levels[-1], i, 1) for i in range(m)]
        levels.append(np.stack(minors, 1).reshape(-1, m - 1))

    def f(a):
        below = a[n - 1][levels[-1][:, 0]]
        for row in range(n - 2, -1, -1):
            columns, signs = levels[row], (-1.0) ** np.arange(n - row)
            below = jnp.sum(a[row][columns] * signs * below.reshape(columns.shape), 1)
        return below[0]

    return f


def _ode(n, steps):
    def f(x):
        def step(y, _):
            return ours.ode_step(jnp, x, y, 2 / steps), None

        return jnp.sum(lax.scan(step, jnp.zeros(n), length=steps)[0])

    return f


def _blocks(f):
    def found(x):
        one = jax.jacrev(functools.partial(ours.reproject, jnp), (0, 1, 2))
        in_weights = jax.vmap(jax.grad(lambda w: 1 - w**2))(x[2])
        return list(jax.vmap(one)(*f.gathered(x), f.seen)), in_weights

    return found


def _sparse_jacobian(f):
    """The stored values, in CSR's order. Two of each observation's are always zero."""

    def found(x):
        (camera, point, weight), in_weights = _blocks(f)(x)
        rows = jnp.concatenate([camera, point, weight[..., None]], 2).reshape(-1, 30)
        return jnp.concatenate([rows[:, np.delete(np.arange(30), [8, 22])].ravel(), in_weights])

    return found


_REWRITTEN = {ours.det: _det, ours.ode: _ode, ours.negbin: lambda: ours.negbin(jnp, gammaln)[0]}
_OPERATORS = {
    ours.newton_step: lambda f: ours.newton_step(f, jax.grad, jax.jvp),
    ours.hand_jacobian: lambda f: ours.hand_jacobian(f, jax.jacfwd, jax.jvp),
    ours.blocks: _blocks,
    ours.sparse_jacobian: _sparse_jacobian,
}


def in_jax(name):
    """Jitted, with NumPy arrays in and out."""
    builder, operator = ours.EVALS[name]
    rewritten = _REWRITTEN.get(builder.func)
    f = rewritten(**builder.keywords) if rewritten else builder(jnp)[0]
    compiled = jax.jit(_OPERATORS.get(operator, jax.value_and_grad)(f))
    return lambda x: jax.tree.map(np.asarray, compiled(x))
