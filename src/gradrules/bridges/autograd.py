"""Rules from autograd, functions for autograd, and autograd as a backend."""

import typing as _t
import warnings as _warnings

import numpy as _np

from gradrules.bridges import _common, _derivatives, _imported
from gradrules.core import containers as _containers
from gradrules.core import operands as _operands
from gradrules.core.frameworks import Bridge as _Bridge
from gradrules.core.snapshots import own_copy as _own_copy
from gradrules.core.values import Function as _Function

try:
    import autograd.builtins as _builtins
    import autograd.core as _core
    import autograd.numpy as _anp
    import autograd.tracer as _tracer
except ImportError as _error:
    raise _common.missing("autograd", "autograd") from _error

__all__ = ["Backend", "export", "rule_from"]

_P = _t.ParamSpec("_P")


def _conjugated(values: _t.Iterable[_t.Any]) -> list[_t.Any]:
    """autograd's cotangents are the conjugates of ours."""
    return [_anp.conj(v) if _np.iscomplexobj(_tracer.getval(v)) else v for v in values]


def _opened(value: _t.Any) -> _t.Any:
    """A container of boxes, where autograd has a box of a container."""

    def opened(leaf: _t.Any) -> _t.Any:
        if not _tracer.isbox(leaf):
            return leaf
        plain = _tracer.getval(leaf)
        if isinstance(plain, dict):
            return {key: opened(leaf[key]) for key in plain}
        if isinstance(plain, (tuple, list)):
            parts = [opened(leaf[i]) for i in range(len(plain))]
            return parts if isinstance(plain, list) else tuple.__new__(type(plain), parts)
        return leaf

    return _containers.map_leaves(opened, value)


def _pull(function: _Function, values: list[_t.Any], seeds: list[_t.Any]) -> list[_t.Any]:
    with _warnings.catch_warnings():
        _warnings.filterwarnings("ignore", "Output seems independent of input")
        pullback, _ = _core.make_vjp(
            lambda xs: _builtins.tuple(function(*_opened(xs))), _builtins.tuple(values)
        )
    return _conjugated(_opened(pullback(tuple(_conjugated(seeds)))))


def _unchanged(leaf: object) -> _t.Any:
    return leaf


def _is_float(leaf: object) -> bool:
    return _operands.is_inexact(_tracer.getval(leaf))


_AUTOGRAD = _imported.Framework(
    "autograd", _unchanged, _unchanged, _tracer.getval, _is_float, _pull
)


def rule_from(fn: _Function) -> _Function:
    """A rule for `rule=`, with the derivatives that autograd finds for `fn`."""
    return _imported.ImportedRule(_AUTOGRAD, fn)


class Backend(_imported.ImportedBackend):
    """Differentiates functions that are written in `autograd.numpy`."""

    _framework = _AUTOGRAD


def _floats(
    flat: _common.ArrayFunction, others: list[_t.Any], *values: object
) -> tuple[_t.Any, ...]:
    """The float outputs. `others` receives them all, since autograd cannot box an integer."""
    others[:] = flat(*values)
    return tuple(filter(_operands.is_inexact, others))


def _derivative(
    argnums: _t.Sequence[int], args: _t.Sequence[_t.Any], vectors: _t.Any, pulls: bool
) -> list[_t.Any]:
    flat, outputs, *point = args
    moving, floats = [i - 2 for i in argnums], _derivatives.float_positions(outputs)
    linear = _derivatives.LinearisedCall(flat, len(point), moving, pulls, floats)
    return list(_opened(_apply(linear, [], *point, *vectors)))


_apply = _tracer.primitive(_floats)
_core.defvjp_argnums(
    _apply,
    lambda argnums, _, args, __: (
        lambda g: _conjugated(_derivative(argnums, args, _conjugated(_opened(g)), pulls=True))
    ),
)
_core.defjvp_argnums(
    _apply,
    lambda argnums, tangents, _, args, __: _builtins.tuple(
        _derivative(argnums, args, tangents, pulls=False)
    ),
)


def _call(f: _Function, args: _t.Sequence[object], kwargs: dict[str, object]) -> _t.Any:
    arguments = [*map(_opened, args)], {name: _opened(value) for name, value in kwargs.items()}
    call = _common.ExportedCall(f, arguments, _tracer.isbox, _own_copy)
    outputs: list[_t.Any] = []
    floats = iter(_opened(_apply(call, outputs, *call.take_operands())))
    return call.result([next(floats) if _operands.is_inexact(y) else y for y in outputs])


def _stop(box: object) -> _t.Any:
    return _containers.map_leaves(_own_copy, _tracer.getval(box))


_BRIDGE = _Bridge(_call, _stop)


class _AutogradExport(_common.Export):
    _bridge = _BRIDGE


def export(f: _t.Callable[_P, object]) -> _t.Callable[_P, _t.Any]:
    """`f` as a function that autograd differentiates, in both modes and to any order."""
    return _AutogradExport(f)
