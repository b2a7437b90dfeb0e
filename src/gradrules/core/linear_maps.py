"""The derivative of one call, as the linear map that a trace applies."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.core.levels import Box
from gradrules.core.operation import Operation
from gradrules.core.snapshots import snapshot
from gradrules.core.tangents import NotImplementedTangent, Scatter, Thunk, conjugate, spread
from gradrules.errors import NoRuleError, name_of

# One entry for each argument, which is None unless its tangent is needed.
Wanted = Sequence[Any]
_PYTHON_NUMBERS = {int, float, complex}


class Derivative:
    """A cotangent `g` is a number or an array, or for several outputs a list with gaps.

    A tangent may be None, and may still need summing over broadcast axes and projecting.
    """

    __slots__ = ()

    def pull(self, g: Any, wanted: Wanted) -> Sequence[Any]:
        """The arguments' tangents."""
        raise NotImplementedError

    def push(self, tangents: Sequence[Any]) -> Sequence[Any]:
        """The tangent of each leaf of the output, from those of the arguments."""
        raise NotImplementedError

    def pull_live(self, g: Any, live: Any, wanted: Wanted) -> tuple[Sequence[Any], Sequence[Any]]:
        """`pull`, where only the `live` elements of the output reach the result.

        The others were dropped by a selection, and give exactly zero even where a partial is
        infinite. Also returns the live elements of each argument; True stands for all.
        """
        return self.pull(g, wanted), [True] * len(wanted)


def force(tangent: Any, op: Operation, position: int) -> Any:
    while type(tangent) is Thunk:
        tangent = tangent._compute()
    if type(tangent) is NotImplementedTangent:
        raise NoRuleError(
            f"{name_of(op.function)} has no derivative in argument {position + 1}: "
            f"{tangent.reason}. Keep that argument constant, or declare a rule that covers it."
        )
    return tangent


class Elementwise(Derivative):
    """A diagonal map, given by `partials(value, *args)`, which is called when they are needed."""

    __slots__ = ("args", "op", "partials", "value")

    def __init__(self, op: Operation, partials: Callable[..., Any], value: Any, args: Any) -> None:
        self.op, self.partials, self.value, self.args = op, partials, value, args

    def _factors(self, wanted: Wanted) -> list[Any]:
        value, args = self.value, self.args
        for arg in args:
            if type(arg) in _PYTHON_NUMBERS:
                # Python's own numbers would raise where NumPy's give inf or NaN.
                args = [
                    np.result_type(value.dtype, a).type(a) if _is_python(a) else a for a in args
                ]
                break
        partials = self.partials(value, *args)
        if type(partials) is not tuple:
            partials = (partials,)
        return [
            None if wanted[i] is None else p if type(p) is np.float64 else force(p, self.op, i)
            for i, p in enumerate(partials)
        ]

    def _scale(self, g: Any, factor: Any) -> Any:
        if type(factor) is int:
            return g if factor == 1 else -g if factor == -1 else g * factor
        if self.op.traits.selects:
            if factor.dtype.kind == "b":
                return np.where(factor, g, 0)
            return np.where(factor != 0, g * factor, 0)
        return g * factor

    def pull(self, g: Any, wanted: Wanted) -> Sequence[Any]:
        return [
            None if p is None else g * p if type(p) is np.float64 and not self.op.traits.selects
            else self._scale(g, p if type(p) is int else conjugate(p))
            for p in self._factors(wanted)
        ]  # fmt: skip

    def push(self, tangents: Sequence[Any]) -> Sequence[Any]:
        pairs = zip(tangents, self._factors(tangents), strict=False)
        terms = [self._scale(tangent, p) for tangent, p in pairs if p is not None]
        return [sum(terms[1:], terms[0]) if terms else None]

    def pull_live(self, g: Any, live: Any, wanted: Wanted) -> tuple[Sequence[Any], Sequence[Any]]:
        tangents: list[Any] = []
        masks: list[Any] = []
        for p in self._factors(wanted):
            tangent, mask = None, live
            if p is not None:
                tangent = self._scale(g, p if type(p) is int else conjugate(p))
                if live is not True and type(p) is not int:
                    tangent = np.where(live, tangent, 0)
                if self.op.traits.selects:
                    mask = spread((p != 0) & live, g.shape)
            tangents.append(tangent)
            masks.append(mask)
        return tangents, masks


def _is_python(value: Any) -> bool:
    return type(value) in _PYTHON_NUMBERS


class Total(Derivative):
    """The derivative of the sum of a whole array, in which most functions end."""

    __slots__ = ("shape",)

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def pull(self, g: Any, wanted: Wanted) -> Sequence[Any]:
        return (spread(g, self.shape),)

    def pull_live(self, g: Any, live: Any, wanted: Wanted) -> tuple[Sequence[Any], Sequence[Any]]:
        return self.pull(g, wanted), (True if live is True else spread(live, self.shape),)


class Roll(Derivative):
    """The derivative of rolling a vector, as periodic stencils do at every step."""

    __slots__ = ("shift",)

    def __init__(self, shift: int) -> None:
        self.shift = shift

    def pull(self, g: Any, wanted: Wanted) -> Sequence[Any]:
        return (rolled(g, -self.shift),)

    def pull_live(self, g: Any, live: Any, wanted: Wanted) -> tuple[Sequence[Any], Sequence[Any]]:
        return self.pull(g, wanted), (True if live is True else rolled(live, -self.shift),)


def rolled(a: Any, shift: int, axis: int = 0) -> Any:
    if type(a) is np.ndarray and a.ndim == 1 and a.size:  # several times as quick as np.roll
        cut = -shift % a.size
        return np.concatenate((a[cut:], a[:cut]))
    return np.roll(a, shift, axis)


class Pullback(Derivative):
    """The derivative of a core operation whose rule returned a pullback."""

    __slots__ = ("args", "kwargs", "op", "pullback")

    def __init__(self, op: Operation, pullback: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.op, self.pullback, self.args, self.kwargs = op, pullback, args, kwargs

    def pull(self, g: Any, wanted: Wanted) -> Sequence[Any]:
        if self.op.traits.linear and len(wanted) == 1:
            return (force(self.pullback(g)[0], self.op, 0),)
        return self._forced(self.pullback, g, wanted)

    def _forced(self, pullback: Any, g: Any, wanted: Wanted) -> list[Any]:
        return [
            None if wanted[i] is None else force(tangent, self.op, i)
            for i, tangent in enumerate(pullback(g))
        ]

    def pull_live(self, g: Any, live: Any, wanted: Wanted) -> tuple[Sequence[Any], Sequence[Any]]:
        traits = self.op.traits
        if live is True and not traits.selects:
            return super().pull_live(g, live, wanted)
        if type(g) is list:
            live = [None if t is None else _as_mask(m, t) for m, t in zip(live, g, strict=True)]
        else:
            live = _as_mask(live, g)
        if traits.rearranges:
            return self.pull(g, wanted), self.pull(live.astype(float), wanted)
        if traits.multilinear:
            return self._pull_products(g, live.astype(float), wanted)
        if traits.reach is None:
            return super().pull_live(g, live, wanted)
        masks = traits.reach(live, *self.args, **self.kwargs)
        tangents = [
            t if t is None or type(t) is Scatter else np.where(mask, t, 0)
            for t, mask in zip(self.pull(g, wanted), masks, strict=False)
        ]
        return tangents, masks

    def _pull_products(self, g: Any, live: Any, wanted: Wanted) -> tuple[list[Any], list[Any]]:
        """A sum of products is NaN only where a live element meets a factor that is not finite."""

        def pulled(cotangent: Any, factors: Sequence[Any]) -> list[Any]:
            pullback = self.op.builtin.rule(*factors, **self.kwargs)[1]
            return self._forced(pullback, cotangent, wanted)

        finite = [np.isfinite(arg) for arg in self.args]
        terms = pulled(live, [np.ones(np.shape(arg)) for arg in self.args])
        finite_terms = pulled(live, [mask.astype(float) for mask in finite])
        clean = pulled(g, [np.where(m, arg, 0) for m, arg in zip(finite, self.args, strict=True)])
        tangents = [
            None if raw is None else np.where(terms[i] == finite_terms[i], clean[i], raw)
            for i, raw in enumerate(self.pull(g, wanted))
        ]
        return tangents, terms


def _as_mask(live: Any, g: Any) -> Any:
    return spread(np.True_, g.shape) if live is True else live


class ElementwiseRule:
    """A built-in `scalar_rule`."""

    def __init__(self, rule: Callable[..., Any]) -> None:
        self.rule = rule

    def linearize(self, op: Operation, args: list[Any], kwargs: Any) -> tuple[Any, Derivative]:
        value = op.evaluate(*args, **kwargs)
        if type(value) is complex:  # Python's own product, as np.float64 is a float
            value = np.complex128(value)
        if op.traits.linear:  # its partials are constants, so the tape need not keep the arrays
            return value, Elementwise(op, self.rule, None, (None,) * len(args))
        return value, Elementwise(op, self.rule, value, args)


class PullbackRule:
    """A built-in `grad` rule."""

    def __init__(self, rule: Callable[..., Any]) -> None:
        self.rule = rule

    def linearize(self, op: Operation, args: list[Any], kwargs: Any) -> tuple[Any, Derivative]:
        if op.traits.linear:
            value, pullback = self.rule(*args, **kwargs)
            keep = op.traits.reach is not None
            return value, Pullback(op, pullback, args if keep else None, kwargs)
        for name, option in kwargs.items():
            if type(option) is np.ndarray or isinstance(option, Box):
                kwargs[name] = snapshot(option)
        value, pullback = self.rule(*args, **kwargs)
        return value, Pullback(op, pullback, args, kwargs)


class NoDerivative:
    """Marks a ufunc whose result is constant almost everywhere."""
