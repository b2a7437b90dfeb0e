"""One autograd.Function for all flat functions. Its derivatives and batches apply it again.

As in the bridge to JAX, operands have the leading axes `batch`, each of which may have length 1.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import numpy as np
import torch
from torch.autograd import forward_ad

from gradrules.bridges._batches import on_batch
from gradrules.bridges._common import ArrayFunction, Export, ExportedCall, replaced
from gradrules.bridges._derivatives import LinearisedCall, RecordedCall
from gradrules.bridges._torch_tensors import is_differentiable, to_array, to_tensor
from gradrules.core.frameworks import Bridge, hide_from_torch_compile
from gradrules.core.snapshots import snapshot
from gradrules.core.values import Function, Shape
from gradrules.errors import ArgumentError, NoRuleError

P = ParamSpec("P")
Tensors = Sequence[Any]


def _uncompiled(function: Function) -> Function:
    """`torch.compile` must break its graph here, and follow nothing that is called from here."""
    disabled: list[Function] = []

    @functools.wraps(function)
    def call(*args: object) -> Any:
        if "torch._dynamo" not in sys.modules:  # which takes a second to import
            return function(*args)
        if not disabled:
            hide_from_torch_compile()
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args)

    return call


def _is_making_graph() -> bool:
    """Whether operations are being recorded, to be replayed on other values."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return torch.jit.is_tracing() or (proxies is not None and proxies.get_proxy_mode() is not None)


def _refuse_graph(name: str) -> NoRuleError:
    return NoRuleError(
        f"{name} computes with NumPy, so the graph that make_fx, torch.func.linearize, "
        "torch.jit.trace, torch.fx or torch.export records would hold its result as a constant. "
        "Use torch.compile without fullgraph, or torch.func.jvp in place of linearize."
    )


@_uncompiled
def is_followed(value: Any) -> bool:
    """Whether PyTorch is differentiating, batching or tracing a tensor."""
    return bool(
        not isinstance(value, torch.Tensor)  # a proxy of torch.fx
        or value.requires_grad
        or torch._C._functorch.is_functorch_wrapped_tensor(value)
        or forward_ad.unpack_dual(value).tangent is not None
        or _is_making_graph()
    )


@_uncompiled
def _call(f: Function, args: Sequence[object], kwargs: dict[str, object]) -> Any:
    call = ExportedCall(f, (args, kwargs), _is_operand, snapshot)
    tensors = call.take_operands()
    if not all(map(torch.is_tensor, tensors)):
        raise _refuse_graph(call.name)
    return call.result(_apply(call, (), tensors))


def _is_operand(leaf: object) -> bool:
    return isinstance(leaf, (torch.Tensor, torch.fx.Proxy))


BRIDGE = Bridge(_call, lambda tensor: tensor.detach().clone())


class TorchExport(Export):
    _bridge = BRIDGE


def export(f: Callable[P, object]) -> Callable[P, Any]:
    """`f`, which computes with NumPy, as a function of tensors that PyTorch can differentiate.

    Tensors, also in containers and keywords, reach `f` as arrays, and other arguments as they are.
    """
    return TorchExport(f)


class _Mapped:
    """A flat function over a batch. It is no tuple, which `torch.func` would take apart."""

    def __init__(self, flat: ArrayFunction, batch: Shape) -> None:
        self.flat, self.batch = flat, batch


def _evaluate(node: _Mapped, tensors: Tensors) -> tuple[Any, ...]:
    # As in torch's own operations, a number on the CPU may join tensors that are elsewhere.
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    outputs = on_batch(node.flat, [np.asarray(to_array(x)) for x in tensors], node.batch)
    return tuple([to_tensor(y, device) for y in outputs])


def _remember(ctx: Any, inputs: Sequence[Any], outputs: Tensors) -> None:
    ctx.node, *tensors = inputs
    ctx.floats = [i for i, output in enumerate(outputs) if is_differentiable(output)]
    ctx.count = len(outputs)
    ctx.save_for_forward(*tensors)
    ctx.save_for_backward(*tensors, *(outputs[-1:] if type(ctx.node.flat) is RecordedCall else ()))
    ctx.set_materialize_grads(False)


@_uncompiled
def _backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
    point, flat, needed = ctx.saved_tensors, ctx.node.flat, ctx.needs_input_grad[1:]
    moving = [i for i, is_needed in enumerate(needed) if is_needed]
    chosen = [i for i in ctx.floats if cotangents[i] is not None]
    found: list[Any] = [None] * len(needed)
    if chosen:
        recorded = flat if type(flat) is RecordedCall else None
        base = flat if recorded is None else recorded.base
        pull = LinearisedCall(base, len(point), moving, True, chosen, recorded)
        seeds = [cotangents[i] for i in chosen]
        for i, tangent in zip(moving, _apply(pull, ctx.node.batch, [*point, *seeds]), strict=True):
            tangent = tangent.sum_to_size(point[i].shape) if ctx.node.batch else tangent
            found[i] = tangent if tangent.is_cpu else tangent.to(point[i].device)
    return None, *found


@_uncompiled
def _jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
    # No other operation of torch may run here: an outer jacfwd would not see it, and give zero.
    point = ctx.saved_tensors[: len(tangents)]
    moving = [i for i, t in enumerate(tangents) if t is not None and is_differentiable(point[i])]
    push = LinearisedCall(ctx.node.flat, len(point), moving, pulls=False, chosen=ctx.floats)
    found = _apply(push, ctx.node.batch, [*point, *[tangents[i] for i in moving]])
    return tuple(replaced([None] * ctx.count, ctx.floats, found))


class Exported(torch.autograd.Function):  # type: ignore[misc]
    """The form with no `setup_context`, for which torch does not inspect a signature each call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        outputs = _evaluate(inputs[0], inputs[1:])
        _remember(ctx, inputs, outputs)
        return outputs

    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)


class Transformable(Exported):
    """The form that `torch.func` needs."""

    @staticmethod
    def forward(*inputs: Any) -> Any:
        return _evaluate(inputs[0], inputs[1:])

    setup_context = staticmethod(_remember)

    @staticmethod
    def vmap(info: Any, axes: Any, node: _Mapped, *tensors: Any) -> Any:
        if not info.batch_size:
            raise ArgumentError("an exported function cannot be mapped over an empty batch.")
        pairs = zip(tensors, axes[1:], strict=True)
        leading = [x.unsqueeze(0) if axis is None else x.movedim(axis, 0) for x, axis in pairs]
        outputs = tuple(_apply(node.flat, (info.batch_size, *node.batch), leading))
        return outputs, (0,) * len(outputs)


_is_transforming = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)


def _apply(flat: ArrayFunction, batch: Shape, tensors: Tensors) -> Tensors:
    if _is_making_graph():
        raise _refuse_graph(flat.name)
    if type(flat) is ExportedCall and torch.is_grad_enabled():
        if moving := [i for i, tensor in enumerate(tensors) if tensor.requires_grad]:
            return _apply(RecordedCall(flat, moving, is_reused=False), batch, tensors)[:-1]
    node = _Mapped(flat, batch)
    if _is_transforming():
        return Transformable.apply(node, *tensors)  # type: ignore[no-any-return]
    if torch.is_grad_enabled() or getattr(forward_ad, "_current_level", 0) >= 0:
        return Exported.apply(node, *tensors)  # type: ignore[no-any-return]
    return _evaluate(node, tensors)
