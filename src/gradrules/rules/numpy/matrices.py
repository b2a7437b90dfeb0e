"""What the rules of `numpy.linalg` share: triangles, stacks and undefined derivatives."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.levels import Box
from gradrules.core.operation import operation
from gradrules.core.tangents import spread
from gradrules.errors import NoRuleError
from gradrules.rules.numpy.products import adjoint
from gradrules.traces.batch import in_any_member


def per_matrix(value: Any) -> Any:
    """One number for each matrix of a stack, ready to broadcast against the stack."""
    return value[..., None, None] if value.shape else value


def identity(a: Any) -> Any:
    """The mask of the diagonal."""
    return np.eye(a.shape[-1], dtype=bool)


def triangle(a: Any, upper: bool = False) -> Any:
    """The mask of a triangle, with the diagonal."""
    rows, columns = a.shape[-2:]
    return np.tri(columns, rows, dtype=bool).T if upper else np.tri(rows, columns, dtype=bool)


def halved_triangle(a: Any, upper: bool = False) -> Any:
    """A triangle of `a` with half of its diagonal."""
    return np.where(triangle(a, upper), np.where(identity(a), a / 2, a), 0)


def hermitian(a: Any, lower: bool) -> Any:
    """The matrix that one triangle stands for."""
    half = halved_triangle(a, not lower)
    return half + adjoint(half)


def onto_triangle(g: Any, upper: bool) -> Any:
    """The tangent of a Hermitian matrix, moved to the triangle that it was read from."""
    return halved_triangle(g + adjoint(g), upper)


def nan_if_singular(a: Any, sign: Any) -> Any:
    """One singular matrix would make `inv` raise for the whole stack, but NaN does not."""
    if not isinstance(sign, Box) and (sign.all() if sign.shape else sign):
        return a
    return np.where(per_matrix(sign == 0), np.nan, a)


def resolution(a: Any) -> float:
    """The relative gap below which rounding leaves few digits of a quotient by it."""
    return max(8 * float(np.finfo(a.dtype).eps), 1e-12)


def live_matrices(live: Any, a: Any, **options: Any) -> tuple[Any, ...]:
    """The `pull_mask` of a function of one stack: a matrix is live if any of its results is."""
    found: Any = np.False_
    for mask in live if type(live) is list else [live]:
        if mask is not None:
            own = tuple(range(a.ndim - 2, mask.ndim))
            found = found | (np.any(mask, axis=own) if own else mask)
    return (spread(per_matrix(found), a.shape),)


def live_triangles(is_upper: Callable[..., bool]) -> Callable[..., tuple[Any, ...]]:
    """The same for a function that reads one triangle, chosen by its options."""
    return lambda live, a, **options: (
        live_matrices(live, a)[0] & triangle(a, is_upper(**options)),
    )


def undefined_at(x: Any, mask: Any, *, why: str) -> Any:
    """A copy of `x` whose masked elements have no derivative: it is an error to depend on them."""
    return x.copy(order="K")


UNDEFINED_AT = operation(undefined_at)


def _refuse_live(live: Any, x: Any, mask: Any, *, why: str) -> tuple[Any, ...]:
    if in_any_member(live & mask):
        raise NoRuleError(why)
    return live, None


def with_nans_of(tangent: Any, g: Any) -> Any:
    """Pass on the NaN in a cotangent `g` that is otherwise zero, and so takes no other part."""
    return tangent + np.sum(g, axis=(-2, -1), keepdims=True)


# A zero cotangent does not show that an element is unused: in V f(w) V' it is zero wherever f is,
# and the true term is 0/0. So the pullback gives NaN, which makes the tape work out what is live.
@builtin.grad(UNDEFINED_AT, linear_in=(0,), selects=True, pull_mask=_refuse_live)
def _undefined_at(x: Any, mask: Any, *, why: str) -> Any:
    def pullback(g: Any) -> Any:
        return g * np.where(mask, x.dtype.type(np.nan), x.dtype.type(1)), None

    return UNDEFINED_AT.bind(x, mask, why=why), pullback
