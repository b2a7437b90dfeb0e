"""A call whose arguments hold JAX's tracers."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gradrules.bridges import _jax_primitive
from gradrules.bridges._common import Export, ExportedCall
from gradrules.core.frameworks import Bridge, bridge_of
from gradrules.core.snapshots import own_copy
from gradrules.core.values import Function
from gradrules.errors import ArgumentError


def is_tracer(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def to_numpy(leaf: object) -> Any:
    return np.array(leaf)[()] if isinstance(leaf, jax.Array) else leaf


def _constant(leaf: object) -> object:
    if bridge_of(leaf) is BRIDGE:
        name = type(leaf).__name__
        raise ArgumentError(
            f"a {name} holds JAX's tracers, but gradrules cannot take it apart. Make it a "
            f"dataclass, or call gr.register_container({name}, flatten, unflatten)."
        )
    return to_numpy(leaf) if isinstance(leaf, jax.Array) else own_copy(leaf)


def _call(f: Function, args: Sequence[object], kwargs: dict[str, object]) -> Any:
    call = ExportedCall(f, (args, kwargs), is_tracer, _constant)
    return call.result(_jax_primitive.apply(call, call.take_operands()))


BRIDGE = Bridge(_call, jax.lax.stop_gradient)


class JaxExport(Export):
    _bridge = BRIDGE
