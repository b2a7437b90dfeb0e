"""A NumPy function as one autograd.Function, whose derivatives and batches apply it again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import numpy as np
import torch

from gradrules.bridges._common import check_callable
from gradrules.bridges._repeats import Repeats
from gradrules.bridges._torch_tensors import is_differentiable, to_array, to_tensor
from gradrules.core.containers import LEAF, flatten
from gradrules.core.levels import concrete
from gradrules.core.operands import as_array, is_inexact, is_number
from gradrules.core.snapshots import own_copy, snapshot
from gradrules.errors import ArgumentError, name_of
from gradrules.operators.arguments import as_output
from gradrules.operators.products import Recording, push

P = ParamSpec("P")
OnArrays = Callable[[Sequence[Any]], Sequence[Any]]  # from a list of arrays to another


def export(f: Callable[P, object]) -> Callable[P, Any]:
    """`f`, which computes with NumPy, as a function of tensors that PyTorch can differentiate.

    Tensors, also in containers and keywords, reach `f` as arrays, and other arguments as they are.
    """
    check_callable(f, "export")

    @functools.wraps(f, updated=())
    def exported(*args: Any, **kwargs: Any) -> Any:
        call = _TensorCall(f, args, kwargs)
        wanted = [i for i, tensor in enumerate(call.tensors) if tensor.requires_grad]
        node = _AutogradState(call.run, wanted if torch.is_grad_enabled() else [])
        tensors = iter(_apply(node, call.tensors))
        return call.structure.build([next(tensors) if x is _SLOT else x for x in call.outputs])

    return exported


_SLOT = object()


class _TensorCall:
    """One call of `f` as a function of its tensors' values. It learns the result's structure."""

    def __init__(self, f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.f, self.keywords = f, list(kwargs)
        self.tensors: list[Any] = []
        self._repeats: Repeats | None = None
        self.templates = [self._template(value) for value in (*args, *kwargs.values())]

    def _template(self, value: object) -> tuple[list[Any], Any]:
        leaves, structure = ([value], LEAF) if type(value) is torch.Tensor else flatten(value)
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if not tensors and not any(type(leaf) is np.ndarray for leaf in leaves):
            return [value], LEAF  # it keeps its identity
        self.tensors += tensors
        # A higher derivative runs `f` again, by when the caller may have reused an array.
        return [_SLOT if isinstance(x, torch.Tensor) else snapshot(x) for x in leaves], structure

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        given, point = iter(arrays), [own_copy(concrete(x)) for x in arrays]
        values = [
            structure.build([next(given) if leaf is _SLOT else leaf for leaf in leaves])
            for leaves, structure in self.templates
        ]
        count = len(values) - len(self.keywords)
        value = self.f(*values[:count], **dict(zip(self.keywords, values[count:], strict=True)))
        result = as_output(value, self.f)
        self.structure = result.structure
        self.outputs = [_SLOT if is_number(leaf) else leaf for leaf in result.leaves]
        outputs = [as_array(leaf) for leaf in result.leaves if is_number(leaf)]
        if self._repeats is None:
            self._repeats = Repeats(name_of(self.f))
            self._repeats.first(point, outputs)
        else:
            self._repeats.again(point, outputs)
        return outputs


class _AutogradState:
    """A flat function. Evaluating it keeps its pullback in the arguments at `wanted`."""

    def __init__(
        self, function: OnArrays, wanted: list[int], shortcut: OnArrays | None = None
    ) -> None:
        self.function, self.wanted = function, wanted
        self.shortcut = shortcut  # the same on plain values, and quicker
        self.recording: Recording | None = None

    def plain(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return self.shortcut(arrays) if self.shortcut else self.function([*map(own_copy, arrays)])

    def evaluate(self, arrays: Sequence[Any]) -> Sequence[Any]:
        if not self.wanted:
            return self.plain(arrays)
        self.recording = Recording(*self._at(arrays, self.wanted))
        outputs: Sequence[Any] = self.recording.value
        return outputs

    def _at(self, arrays: Sequence[Any], moving: list[int]) -> tuple[Any, list[Any]]:
        """The function of only the `moving` arguments, and those."""

        def partial(values: Sequence[Any]) -> Any:
            given = dict(zip(moving, values, strict=True))
            return self.function(
                [given[i] if i in given else own_copy(x) for i, x in enumerate(arrays)]
            )

        return partial, [arrays[i] for i in moving]

    def pulled(self, count: int, moving: list[int], seeded: list[int]) -> _AutogradState:
        """From the `count` arguments and the `seeded` outputs' cotangents, to the tangents."""

        def pull(recording: Recording, arrays: Sequence[Any]) -> list[Any]:
            given = dict(zip(seeded, arrays[count:], strict=True))
            parts = recording.pull([given.get(i) for i in recording.outputs.positions])
            return _dense(parts, recording.inputs.values)

        def function(arrays: Sequence[Any]) -> list[Any]:
            return pull(Recording(*self._at(arrays[:count], moving)), arrays)

        if self.recording is None or moving != self.wanted:
            return _AutogradState(function, [])
        return _AutogradState(function, [], functools.partial(pull, self.recording))

    def pushed(self, count: int, moving: list[int]) -> _AutogradState:
        """From the `count` arguments and the `moving` ones' tangents, to the float outputs'."""

        def function(arrays: Sequence[Any]) -> list[Any]:
            value, parts = push(*self._at(arrays[:count], moving), list(arrays[count:]))
            return _dense(parts, [leaf for leaf in value if is_inexact(leaf)])

        return _AutogradState(function, [])

    def mapped(self, axes: Sequence[int | None], size: int) -> _AutogradState:
        """One call for each member of a batch, with the results stacked."""

        def over(each: OnArrays, arrays: Sequence[Any]) -> list[Any]:
            pairs = [*zip(arrays, axes, strict=True)]
            rows = [
                each([x if a is None else own_copy(x[(*[slice(None)] * a, i)]) for x, a in pairs])
                for i in range(size)
            ]
            return [np.stack(column) for column in zip(*rows, strict=True)]

        def function(arrays: Sequence[Any]) -> list[Any]:
            return over(lambda row: self.function([*map(own_copy, row)]), arrays)

        if not size:
            raise ArgumentError("an exported function cannot be mapped over an empty batch.")
        return _AutogradState(function, [], functools.partial(over, self.plain))


def _dense(parts: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    pairs = zip(parts, values, strict=True)
    return [np.zeros(x.shape, x.dtype) if part is None else part for part, x in pairs]


def _evaluate(node: _AutogradState, tensors: Sequence[Any]) -> tuple[Any, ...]:
    # As in torch's own operations, a number on the CPU may join tensors that are elsewhere.
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    return tuple([to_tensor(y, device) for y in node.evaluate([*map(to_array, tensors)])])


def _remember(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    ctx.node, *tensors = inputs
    ctx.floats = [is_differentiable(output) for output in outputs]
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
    tensors = ctx.saved_tensors
    moving = [i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
    seeded = [i for i, g in enumerate(cotangents) if g is not None and ctx.floats[i]]
    found: list[Any] = [None] * len(tensors)
    if seeded:
        node = ctx.node.pulled(len(tensors), moving, seeded)
        tangents = _apply(node, [*tensors, *[cotangents[i] for i in seeded]])
        for i, tangent in zip(moving, tangents, strict=True):
            found[i] = tangent if tangent.is_cpu else tangent.to(tensors[i].device)
    return None, *found


def _jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
    # No other operation of torch may run here: an outer jacfwd would not see it, and give zero.
    tensors = ctx.saved_tensors
    moving = [i for i, t in enumerate(tangents) if t is not None and is_differentiable(tensors[i])]
    node = ctx.node.pushed(len(tensors), moving)
    found = iter(_apply(node, [*tensors, *[tangents[i] for i in moving]]))
    return tuple([next(found) if is_float else None for is_float in ctx.floats])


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
    def vmap(info: Any, axes: Any, node: _AutogradState, *tensors: Any) -> Any:
        outputs = _apply(node.mapped(axes[1:], info.batch_size), tensors)
        return outputs, (0,) * len(outputs)


_is_transforming = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)


def _apply(node: _AutogradState, tensors: Sequence[Any]) -> Any:
    if _is_transforming():
        return Transformable.apply(node, *tensors)
    if torch.is_grad_enabled() or getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0:
        return Exported.apply(node, *tensors)
    return _evaluate(node, tensors)
