"""The derivative of one call, as the linear map that a trace applies."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from gradrules.callstack import Place, Site
from gradrules.core.levels import Box, concrete
from gradrules.core.operands import as_array
from gradrules.core.operation import Operation
from gradrules.core.snapshots import snapshot
from gradrules.core.tangents import NotImplementedTangent, Scatter, Thunk, conjugate, spread
from gradrules.core.values import Array, DType, Function, Operand, Plain
from gradrules.errors import NoRuleError, name_of

# One entry for each argument, which is None unless its tangent is needed.
Wanted = Sequence[Any]
Pulled = tuple[Sequence[Any], Sequence[Any]]  # the arguments' tangents, and their live elements
_PYTHON_NUMBERS = {int, float, complex}
_UNREADY = {Thunk, NotImplementedTangent}


class Derivative:
    """A cotangent `g` is a number or an array, or for several outputs a list with gaps.

    A tangent may be None, and may still need summing over broadcast axes and projecting.
    """

    __slots__ = ()
    is_elementwise: ClassVar[bool] = False  # each output's element depends on one of each argument

    def pulls_new_arrays(self) -> bool:
        """Whether nothing else refers to the arrays that `pull` returns."""
        return False

    def pull(self, g: Any, wanted: Wanted) -> Sequence[Any]:
        """The arguments' tangents."""
        raise NotImplementedError

    def push(self, tangents: Sequence[Any]) -> Sequence[Any]:
        """The tangent of each leaf of the output, from those of the arguments."""
        raise NotImplementedError

    def pull_live(self, g: Any, live: Any, wanted: Wanted) -> Pulled:
        """`pull`, where only the `live` elements of the output reach the result.

        The others were dropped by a selection, and give exactly zero even where a partial is
        infinite. Also returns the live elements of each argument; True stands for all.
        """
        return self.pull(g, wanted), [True] * len(wanted)

    def describe(self) -> str:
        """What it is the derivative of, for `debug_nans`."""
        raise NotImplementedError


class UserCall(Protocol):
    """A call that goes to a user's rule, as `custom` hands it to a trace."""

    leaves: Sequence[Any]  # of its arguments
    place: Place | Site

    def linearize(self, wanted: Wanted) -> tuple[Any, Derivative]:
        """Run the rule with the wanted leaves opened. `wanted` has their shapes and dtypes."""


def force(tangent: Any, op: Operation, position: int) -> object:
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
    is_elementwise = True

    def __init__(
        self, op: Operation, partials: Callable[..., Any], value: Any, args: Sequence[Any]
    ) -> None:
        self.op, self.partials, self.value, self.args = op, partials, value, args

    def describe(self) -> str:
        return name_of(self.op.function)

    def kept_value(self) -> Any:
        """The value, or None if the partials do not read it."""
        return self.value

    def factors(self, wanted: Wanted) -> list[Any]:
        """The partials in the wanted arguments."""
        value, args = self.kept_value(), self.args
        for arg in args:
            if type(arg) is not np.ndarray and holds_pythons(arg):
                # Python's own numbers would raise where NumPy's give inf or NaN.
                args = [_as_numpys(a, value.dtype) if holds_pythons(a) else a for a in args]
                break
        partials = self.partials(value, *args)
        if type(partials) is not tuple:
            partials = (partials,)
        return [
            None if wanted[i] is None else p if type(p) is np.float64 else force(p, self.op, i)
            for i, p in enumerate(partials)
        ]

    def _scale(self, g: Array, factor: Any) -> Any:
        if type(factor) is int:
            return g if factor == 1 else -g if factor == -1 else g * factor
        if self.op.traits.selects:
            if factor.dtype.kind == "b":
                return np.where(factor, g, 0)
            return np.where(factor != 0, g * factor, 0)
        if type(g) is np.ndarray and not any(g.strides) and self._can_hand_on(g, factor):
            return factor
        return g * factor

    def _can_hand_on(self, uniform: Plain, factor: Any) -> bool:
        """Whether a factor meets a sum's ones, and is a new array that no write can reach."""
        if uniform.size < 2 or uniform.item(0) != 1 or uniform.dtype.kind != "f":
            return False
        plain, kept = concrete(factor), map(concrete, (self.kept_value(), *self.args))
        fits = type(plain) is np.ndarray and plain.base is None and plain.shape == uniform.shape
        return fits and plain.dtype == uniform.dtype and all(plain is not x for x in kept)

    def pull(self, g: Any, wanted: Wanted) -> Sequence[Any]:
        return [
            None if p is None else g * p if type(p) is np.float64 and not self.op.traits.selects
            else self._scale(g, p if type(p) is int else conjugate(p))
            for p in self.factors(wanted)
        ]  # fmt: skip

    def push(self, tangents: Sequence[Any]) -> Sequence[Any]:
        pairs = zip(tangents, self.factors(tangents), strict=False)
        terms = [self._scale(tangent, p) for tangent, p in pairs if p is not None]
        return [sum(terms[1:], terms[0]) if terms else None]

    def pull_live(self, g: Any, live: Any, wanted: Wanted) -> Pulled:
        tangents: list[Any] = []
        masks: list[Any] = []
        for p in self.factors(wanted):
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


def holds_pythons(value: object) -> bool:
    """Whether it is one of Python's numbers, or `prepare` traces it as one."""
    return type(value._value if isinstance(value, Box) else value) in _PYTHON_NUMBERS


def _as_numpys(number: Any, like: DType) -> Any:
    dtype = np.result_type(like, concrete(number))
    return dtype.type(1) * number if isinstance(number, Box) else dtype.type(number)


class CorePullback(Derivative):
    """The derivative of a core operation whose rule returned a pullback."""

    __slots__ = ("args", "kwargs", "op", "pullback")

    def __init__(
        self, op: Operation, pullback: Function, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.op, self.pullback, self.args, self.kwargs = op, pullback, args, kwargs

    def describe(self) -> str:
        return name_of(self.op.function)

    def pulls_new_arrays(self) -> bool:
        return self.op.function is np.matmul

    def rerun(self, args: Sequence[Any]) -> tuple[Any, Function]:
        """The rule's value and pullback at other arguments."""
        assert isinstance(self.op.derivative, PullbackRule)
        return self.op.derivative.rule(*args, **self.kwargs)  # type: ignore[no-any-return]

    def at(self, args: Sequence[Any]) -> "CorePullback":
        """The derivative at other arguments."""
        if all(new is old for new, old in zip(args, self.args, strict=True)):
            return self
        return CorePullback(self.op, self.rerun(args)[1], args, self.kwargs)

    def pull(self, g: Any, wanted: Wanted) -> Sequence[Any]:
        tangents = list(self.pullback(g))
        for i, tangent in enumerate(tangents):
            if wanted[i] is None:
                tangents[i] = None
            elif type(tangent) in _UNREADY:
                tangents[i] = force(tangent, self.op, i)
        return tangents

    def pull_live(self, g: Any, live: Any, wanted: Wanted) -> Pulled:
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
        if traits.pull_mask is None:
            return super().pull_live(g, live, wanted)
        masks = traits.pull_mask(live, *self.args, **self.kwargs)
        tangents = [
            t if t is None or type(t) is Scatter else np.where(mask, t, 0)
            for t, mask in zip(self.pull(g, wanted), masks, strict=False)
        ]
        return tangents, masks

    def _pull_products(self, g: Array, live: object, wanted: Wanted) -> Pulled:
        """A sum of products is NaN only where a live element meets a factor that is not finite."""

        def pulled(cotangent: Any, factors: Sequence[Any]) -> Sequence[Any]:
            return self.at(factors).pull(cotangent, wanted)

        finite = [np.isfinite(arg) for arg in self.args]
        terms = pulled(live, [np.ones(np.shape(arg)) for arg in self.args])
        finite_terms = pulled(live, [mask.astype(float) for mask in finite])
        clean = pulled(g, [np.where(m, arg, 0) for m, arg in zip(finite, self.args, strict=True)])
        tangents = [
            None if raw is None else np.where(terms[i] == finite_terms[i], clean[i], raw)
            for i, raw in enumerate(self.pull(g, wanted))
        ]
        return tangents, terms


def _as_mask(live: Operand, g: Array) -> Any:
    return spread(np.True_, g.shape) if live is True else live


class BuiltinRule:
    """The derivative of a core operation, as `builtin.py` declares it."""

    def __init__(self, rule: Function) -> None:
        self.rule = rule

    def linearize(
        self, op: Operation, args: list[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, Derivative]:
        """The value at arguments of a lower level, and the derivative there."""
        return self.rule(*args, **kwargs)  # type: ignore[no-any-return]


class ElementwiseRule(BuiltinRule):
    """A built-in `scalar_rule`."""

    def linearize(
        self, op: Operation, args: list[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, Derivative]:
        if op.traits.in_double:
            partials = functools.partial(self._in_double, op, kwargs)
            value = op.bind(*args, **kwargs)
            return value, Elementwise(op, partials, value, [as_array(arg) for arg in args])
        # An outer level may track the arguments too, and only NumPy's functions find it themselves.
        value = op.evaluate(*args, **kwargs) if op.is_numpy else op.bind(*args, **kwargs)
        if type(value) is complex:  # Python's own product, as np.float64 is a float
            value = np.complex128(value)
        if op.traits.linear:  # its partials are constants, so the tape need not keep the arrays
            return value, Elementwise(op, self.rule, None, (None,) * len(args))
        return value, Elementwise(op, self.rule, value, args)

    def _in_double(self, op: Operation, kwargs: dict[str, Any], y: Array, *args: Array) -> object:
        """Giving numbers the result's dtype would make a degree a float, and an order complex."""
        integers = _integer_positions(op.function)
        wide = [_widened(arg, i in integers) for i, arg in enumerate(args)]
        if y.dtype.char in "fF":
            y = op.bind(*wide, **kwargs)
        return self.rule(y, *wide, **kwargs)


@functools.cache
def _integer_positions(function: Function) -> list[int]:
    """The arguments for which a ufunc has an integer loop."""
    if not isinstance(function, np.ufunc):
        return []
    return [i for i in range(function.nin) if any(loop[i] in "ilqpn" for loop in function.types)]


def _widened(x: Array, keep_integer: bool) -> Array:
    if keep_integer and x.dtype.kind in "biu":
        dtype = np.dtype("long")
    else:
        dtype = np.promote_types(x.dtype, np.float64)
    return x if x.dtype == dtype else x.astype(dtype)


class PullbackRule(BuiltinRule):
    """A built-in `grad` rule."""

    def linearize(
        self, op: Operation, args: list[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, Derivative]:
        if op.traits.linear:
            value, pullback = self.rule(*args, **kwargs)
            return value, CorePullback(op, pullback, args if op.traits.pull_mask else (), kwargs)
        for name, option in kwargs.items():
            if type(option) is np.ndarray or isinstance(option, Box):
                kwargs[name] = snapshot(option)
        value, pullback = self.rule(*args, **kwargs)
        return value, CorePullback(op, pullback, args, kwargs)
