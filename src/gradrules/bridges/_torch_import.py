"""Torch's backward, made to raise where it would silently drop a derivative."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from gradrules.bridges._audit import disagrees
from gradrules.bridges._common import check_callable, replaced
from gradrules.bridges._imported import Framework, ImportedBackend, ImportedRule
from gradrules.bridges._torch_tensors import is_differentiable, to_array, to_tensor
from gradrules.core.containers import flatten, map_leaves
from gradrules.core.values import Array, Function
from gradrules.errors import NoRuleError, name_of

Tensors = Sequence[Any]

# While a function runs to be differentiated: the hand-written backwards that it has called.
_backwards: ContextVar[set[str] | None] = ContextVar("backwards", default=None)


def _pull(function: Function, values: list[Any], seeds: list[Any]) -> Tensors:
    enclosing = _backwards.get()
    called: set[str] = set()
    with torch.inference_mode(False), torch.enable_grad():
        # Clones, since one tensor may be given twice, and torch forbids writes to a leaf.
        inputs = [x.clone() if x.requires_grad else x.clone().requires_grad_() for x in values]
        token = _backwards.set(called)
        try:
            outputs = function(*[x.clone() for x in inputs])
        finally:
            _backwards.reset(token)
        live = [(y, g) for y, g in zip(outputs, seeds, strict=True) if y.requires_grad]
        ys, gs = [y for y, _ in live], [g.to(y) for y, g in live]
        if live:
            again = enclosing is not None
            found = torch.autograd.grad(ys, inputs, gs, create_graph=again, materialize_grads=True)
        else:
            found = [torch.zeros_like(x) for x in inputs]
        if enclosing is not None:
            enclosing |= called | _hand_written(ys)
        elif called:
            for position, tangent in enumerate(found):
                if _disagrees(function, values, position, seeds, tangent):
                    raise RuntimeError(
                        f"{', '.join(sorted(called))} is once_differentiable, leaves torch, or "
                        "uses an intermediate result of forward, so its derivative would be wrong"
                    )
    return found  # type: ignore[no-any-return]


def _hand_written(outputs: Tensors) -> set[str]:
    """The names of the backwards in a graph that are written in Python."""
    pending, seen = [y.grad_fn for y in outputs], {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    custom = torch.autograd.function.BackwardCFunction
    return {type(node).__name__ for node in seen if isinstance(node, custom)}


def _disagrees(
    function: Function, values: Tensors, position: int, seeds: Tensors, tangent: object
) -> bool:
    def terms(x: Array) -> Any:
        point = replaced(values, [position], [to_tensor(x)])
        pairs = zip(function(*[value.clone() for value in point]), seeds, strict=True)
        return np.concatenate([np.ravel(to_array(y * g.conj()).real) for y, g in pairs])

    return disagrees(terms, to_array(values[position]), to_array(tangent))


def _to_torch(leaf: object) -> Any:
    if isinstance(leaf, (np.ndarray, np.inexact, float, complex)):
        return to_tensor(leaf) if np.asarray(leaf).dtype.kind in "biufc" else leaf
    return leaf


def _to_numpy(leaf: Any) -> Any:
    if type(leaf).__module__ == "torch.return_types":
        return tuple(map(_to_numpy, leaf))
    return to_array(leaf).copy() if torch.is_tensor(leaf) else leaf


def _is_float(leaf: object) -> bool:
    return torch.is_tensor(leaf) and is_differentiable(leaf)


_TORCH = Framework("PyTorch", _to_torch, _to_numpy, _to_numpy, _is_float, _pull)


def rule_from(fn: Any) -> Function:
    """A rule for `rule=`, with the derivatives of a torch function or `autograd.Function` class."""
    check_callable(fn, "rule_from")
    is_class = isinstance(fn, type) and issubclass(fn, torch.autograd.Function)

    @functools.wraps(fn, updated=())
    def attached(*args: object, **kwargs: Any) -> Any:
        def call(args: Any) -> Any:
            result = (fn.apply if is_class else fn)(*args, **kwargs)
            return tuple(result) if type(result).__module__ == "torch.return_types" else result

        result = call(args)
        # One argument may well be unused, but not all of them.
        if _is_detached(result) and _is_detached(call(map_leaves(_tracked, args))):
            raise NoRuleError(
                f"PyTorch sees no derivative in {name_of(fn)}: its result does not require grad. "
                "Compute it with no detach() or NumPy, or write it as an autograd.Function."
            )
        return result

    return ImportedRule(_TORCH, attached)


def _is_detached(result: object) -> bool:
    return not any(y.requires_grad for y in flatten(result)[0] if _is_float(y))


def _tracked(leaf: Any) -> Any:
    return leaf.detach().requires_grad_().clone() if _is_float(leaf) else leaf


def _pull_attached(function: Function, values: list[Any], seeds: list[Any]) -> Tensors:
    """A result that does not require grad must be a constant."""
    detached = []

    def watched(*inputs: object) -> Any:
        outputs = function(*inputs)
        detached.append(_is_detached(outputs))
        return outputs

    found = _pull(watched, values, seeds)
    if seeds and detached[0] and _backwards.get() is None:
        if any(_disagrees(function, values, i, seeds, t) for i, t in enumerate(found)):
            raise NoRuleError(
                "PyTorch sees no derivative, though the result changes with the argument: it does "
                "not require grad. Compute it with no detach(), item() or NumPy."
            )
    return found


class Backend(ImportedBackend):
    """Differentiates functions that are written in torch. Arguments and results are NumPy's."""

    __module__ = "gradrules.bridges.torch"
    _framework = _TORCH._replace(pull=_pull_attached)
