"""Rules from JAX, functions for JAX, and JAX as a backend."""

import typing as _t

import numpy as _np

from gradrules import errors as _errors
from gradrules.bridges import _common, _imported
from gradrules.core import operands as _operands
from gradrules.core.values import Function as _Function

try:
    import jax as _jax
    import jax.numpy as _jnp
except ImportError as _error:
    raise _common.missing("JAX", "jax") from _error

from gradrules.bridges import _jax_export, _jax_primitive

__all__ = ["Backend", "export", "rule_from"]

_P = _t.ParamSpec("_P")


def _to_jax(leaf: object) -> _t.Any:
    if not isinstance(leaf, (_np.ndarray, _np.inexact)) or not _operands.is_number(leaf):
        return leaf
    _check_precision(leaf)
    _jax_primitive.check_integers(_np.asarray(leaf), _jax.dtypes.canonicalize_dtype(leaf.dtype))
    return _jnp.array(leaf)


def _check_precision(leaf: object) -> None:
    if _jax_primitive.is_narrowed(dtype := _operands.dtype_of(leaf)):
        raise _errors.ArgumentError(
            f"JAX would round a {dtype} value to single precision, because its x64 mode is off. "
            f"{_jax_primitive.ENABLE_X64}, or pass float32 values."
        )


def _peek(leaf: _t.Any) -> _t.Any:
    return _jax_export.to_numpy(leaf.to_concrete_value() if _jax_export.is_tracer(leaf) else leaf)


def _is_float(leaf: object) -> bool:
    if isinstance(leaf, _jax.Array):
        return bool(_jnp.issubdtype(leaf.dtype, _jnp.inexact))
    return _operands.is_inexact(leaf)


def _pull(function: _Function, values: list[_t.Any], seeds: list[_t.Any]) -> list[_t.Any]:
    for value in values:
        _check_precision(value)
    outputs, pullback = _jax.vjp(lambda *xs: list(map(_jnp.asarray, function(*xs))), *values)
    seeds = [_jnp.asarray(g, y.dtype) for g, y in zip(seeds, outputs, strict=True)]
    return _jax_primitive.conjugated(pullback(_jax_primitive.conjugated(seeds)))


_JAX = _imported.Framework("JAX", _to_jax, _jax_export.to_numpy, _peek, _is_float, _pull)


def rule_from(fn: _Function) -> _Function:
    """A rule for `rule=`, with the derivatives that JAX finds for `fn`."""
    return _imported.ImportedRule(_JAX, fn)


class Backend(_imported.ImportedBackend):
    """Differentiates functions that are written in `jax.numpy`."""

    _framework = _JAX


def export(f: _t.Callable[_P, object]) -> _t.Callable[_P, _t.Any]:
    """`f` as a function that JAX can compile, batch, and differentiate to any order."""
    return _jax_export.JaxExport(f)
