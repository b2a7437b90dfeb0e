"""The operators as users call them. Each fixes the other arguments, and asks a backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ParamSpec

import numpy as np

from gradrules.arrays.scratch import tracked_buffer
from gradrules.core.containers import flatten_data, map_data
from gradrules.core.operands import dtype_of, is_inexact, shape_of
from gradrules.core.transformed import HoldsUsersValues, Transformed
from gradrules.core.values import Function, Plain
from gradrules.errors import ArgumentError, TangentError, count, name_of
from gradrules.operators import dense
from gradrules.operators.arguments import Leaves
from gradrules.operators.backend import Backend, Pullback
from gradrules.operators.modes import Automatic, SecondOrder, check_backend_type, pullback_of
from gradrules.operators.parallel import Spread
from gradrules.operators.partial import Argnums, Partial, checked_argnums
from gradrules.operators.products import Unary
from gradrules.operators.reruns import repeated, repeated_nearby
from gradrules.operators.sparse import Sparse
from gradrules.operators.splitting import SplittingPartial

P = ParamSpec("P")
_AUTOMATIC = Automatic()


def _checked(f: Any, backend: Backend | None) -> Backend:
    if not callable(f):
        raise ArgumentError(f"an operator takes a function first, not {f!r}: gr.gradient(f)(x).")
    return _AUTOMATIC if backend is None else check_backend_type(backend)


def _spread(
    f: Function, backend: Backend | None, executor: object, progress: bool
) -> Backend | None:
    if executor is None and not progress:
        return backend
    return Spread(_checked(f, backend), executor, progress)


class Derived(Transformed, HoldsUsersValues):
    """An operator's result. A class, so that it can be pickled."""

    def __init__(
        self, operator: str, f: Function, argnums: Argnums, has_aux: bool, backend: Backend | None
    ) -> None:
        self._backend, self._argnums = _checked(f, backend), checked_argnums(argnums)
        self._operator, self._f, self._has_aux = operator, f, has_aux
        functools.update_wrapper(self, f, updated=())

    def _around(self, change: Callable[[Function], Function]) -> Derived:
        return Derived(self._operator, change(self._f), self._argnums, self._has_aux, self._backend)

    def __repr__(self) -> str:
        return f"<{self._operator} of {name_of(self._f)}>"

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        partial = SplittingPartial(self._f, self._argnums, self._has_aux, args, kwargs)
        if self._operator in ("derivative", "value_and_derivative"):
            _check_scalar(partial)
        elif self._operator == "hessian" and not isinstance(self._backend, Sparse):
            size = dense.coordinates(Leaves.of(partial.x).specs)
            dense.check_size(size, size)
        backend = self._backend
        if backend is _AUTOMATIC:
            result = getattr(backend, self._operator)(partial, partial.x)
        else:
            with _checking_reruns(backend, partial) as f:
                result = getattr(backend, self._operator)(f, partial.x)
        if not self._has_aux:
            return result
        aux = partial.aux(_starts_at_x(backend))
        if self._operator.startswith("value_and"):
            return (result[0], aux), result[1]
        return result, aux


def _starts_at_x(backend: Backend) -> bool:
    if isinstance(backend, SecondOrder):
        return _starts_at_x(backend.outer) and _starts_at_x(backend.inner)
    return backend._uses_traces or backend._takes_differences


def _checking_reruns(backend: Backend, partial: Partial) -> AbstractContextManager[Unary]:
    """The function for a backend. Those on our own traces know when they must run it again."""
    if isinstance(backend, Spread):
        return nullcontext(partial)
    if isinstance(backend, Sparse) or not backend._uses_traces:
        partial.expect_reruns()
    if backend._takes_differences:
        return repeated_nearby(partial)
    if backend._uses_traces:
        return nullcontext(partial)
    return repeated(partial, partial.x, f"by {type(backend).__name__.lstrip('_')}")


class _Applied(functools.partial[Any], Transformed):
    """One of our functions, with the user's as its first argument."""

    def _around(self, change: Callable[[Function], Function]) -> _Applied:
        return _Applied(self.func, change(self.args[0]), *self.args[1:])


def _check_scalar(partial: Partial) -> None:
    for x in (partial.x,) if partial.single else partial.x:
        if not is_inexact(x) or shape_of(x):
            found = f"an array of shape {x.shape}" if is_inexact(x) else f"a {type(x).__name__}"
            raise ArgumentError(
                f"a derivative is taken in a scalar, but {partial.__name__} was given {found}. Use "
                "gr.gradient or gr.jacobian."
            )


def gradient(
    f: Callable[P, object],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    backend: Backend | None = None,
) -> Callable[P, Any]:
    """The gradient of a real scalar function, as a function of the same arguments."""
    return Derived("gradient", f, argnums, has_aux, backend)


def value_and_gradient(
    f: Callable[P, object],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    backend: Backend | None = None,
) -> Callable[P, tuple[Any, Any]]:
    """Like `gradient`, but the function returns `(value, gradient)`."""
    return Derived("value_and_gradient", f, argnums, has_aux, backend)


def jacobian(
    f: Callable[P, object],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    backend: Backend | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Callable[P, Any]:
    """The Jacobian, of shape `out.shape + in.shape`, as a function of the same arguments.

    Its chunks run on `executor`, from `concurrent.futures`, and `progress` shows a bar.
    """
    backend = _spread(f, backend, executor, progress)
    return Derived("jacobian", f, argnums, has_aux, backend)


def value_and_jacobian(
    f: Callable[P, object],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    backend: Backend | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Callable[P, tuple[Any, Any]]:
    """Like `jacobian`, but the function returns `(value, jacobian)`."""
    backend = _spread(f, backend, executor, progress)
    return Derived("value_and_jacobian", f, argnums, has_aux, backend)


def derivative(
    f: Callable[P, object],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    backend: Backend | None = None,
) -> Callable[P, Any]:
    """The derivative in a scalar, shaped like the result, as a function of the same arguments."""
    return Derived("derivative", f, argnums, has_aux, backend)


def value_and_derivative(
    f: Callable[P, object],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    backend: Backend | None = None,
) -> Callable[P, tuple[Any, Any]]:
    """Like `derivative`, but the function returns `(value, derivative)`."""
    return Derived("value_and_derivative", f, argnums, has_aux, backend)


def hessian(
    f: Callable[P, object],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    backend: Backend | None = None,
) -> Callable[P, Any]:
    """The Hessian of a real scalar function, of shape `in.shape + in.shape`."""
    return Derived("hessian", f, argnums, has_aux, backend)


def hvp(f: Function, *, backend: Backend | None = None) -> Function:
    """The product of the Hessian with `v`, as a function of `(x, v, *args)`: SciPy's `hessp`."""
    return _Applied(_hvp, f, _checked(f, backend))


def _hvp(
    f: Function, backend: Backend, x: object, v: object, /, *args: object, **kwargs: object
) -> object:
    partial = SplittingPartial(f, 0, False, (x, *args), kwargs)
    inputs = Leaves.of(partial.x)
    with _checking_reruns(backend, partial) as again:
        return backend.hvp(again, partial.x, inputs.tangent(inputs.read_direction(v, "v")))


def vjp(f: Function, /, *args: Any, backend: Backend | None = None) -> tuple[Any, Pullback]:
    """`f(*args)` and its pullback, which maps a cotangent to one tangent for each argument."""
    chosen = _checked(f, backend)
    partial = SplittingPartial(f, tuple(range(len(args))), False, args, {})
    with _checking_reruns(chosen, partial) as again:
        return pullback_of(chosen, again, partial.x)


def jvp(
    f: Function, args: Sequence[Any], tangents: Sequence[Any], *, backend: Backend | None = None
) -> tuple[Any, Any]:
    """`f(*args)` and its derivative along `tangents`, one for each argument. None is zero."""
    chosen = _checked(f, backend)
    if not isinstance(args, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        raise ArgumentError(
            "jvp takes the arguments and tangents as tuples: gr.jvp(f, (x,), (v,))."
        )
    if len(args) != len(tangents):
        raise TangentError(
            f"jvp was given {count(len(tangents), 'tangent')} for {count(len(args), 'argument')}. "
            "Give one for each, with None for a constant."
        )
    moving = tuple(i for i, tangent in enumerate(tangents) if tangent is not None)
    partial = SplittingPartial(f, moving, False, args, {})
    inputs = Leaves.of(partial.x)
    seeds = [
        seed
        for i, x in zip(moving, partial.x, strict=True)
        for seed in Leaves.of(x).read_direction(tangents[i], f"tangents[{i}]")
    ]
    chosen = chosen if inputs.values else _AUTOMATIC
    with _checking_reruns(chosen, partial) as again:
        value, parts = chosen._push(again, partial.x, seeds)
    return value, Leaves.of(value).tangent(parts)


def from_inplace(f: Function, like: Any) -> Function:
    """Turn `f(y, x, ...)`, which fills `y`, into a function of `(x, ...)` that returns `y`.

    `y` starts as zeros with the shape and dtype of `like`, which may be a container of arrays.
    """
    _checked(f, None)
    if not all(isinstance(leaf, np.ndarray) for leaf in flatten_data(like)[0]):
        raise ArgumentError("from_inplace needs an array as `like`, or a container of arrays.")
    return _Applied(_filled, f, like)


def _filled(f: Function, like: Plain, /, *args: object, **kwargs: object) -> Any:
    floats = [leaf for leaf in flatten_data(args[:1])[0] if is_inexact(leaf)]
    is_complex = any(dtype_of(leaf).kind == "c" for leaf in floats)

    def blank(leaf: Plain) -> Any:
        dtype = leaf.dtype if is_inexact(leaf) else np.dtype(float)
        return tracked_buffer(
            np.zeros(leaf.shape, np.result_type(dtype, 1j if is_complex else 1.0))
        )

    y = map_data(blank, like)
    f(y, *args, **kwargs)
    return y
