"""A framework's function as a primitive whose pullback is such a primitive again."""

import functools
from collections.abc import Callable, Sequence
from types import CellType
from typing import Any, NamedTuple

from gradrules.bridges._audit import Audit, Product, floats, with_floats
from gradrules.bridges._common import check_callable, own_tangent, replaced
from gradrules.bridges._repeats import Repeats
from gradrules.core.containers import flatten, map_leaves
from gradrules.core.copying import Variable
from gradrules.core.levels import Box
from gradrules.core.locks import new_lock
from gradrules.core.reachable import Reachable, load
from gradrules.core.rebinding import Rebinding, Setting, Usage
from gradrules.core.tangents import Thunk
from gradrules.core.values import Array, Function
from gradrules.decorators import grad, primitive
from gradrules.errors import ArgumentError, GradRulesError, NoRuleError, TangentError, name_of
from gradrules.operators.backend import Backend, Pullback
from gradrules.operators.modes import Reverse


class Framework(NamedTuple):
    """What differs between frameworks."""

    name: str
    to_framework: Callable[[Any], Any]  # a leaf; anything but an array is left as it is
    to_numpy: Callable[[Any], Any]  # the reverse
    peek: Callable[[Any], Any]  # the same, for a leaf that the framework may be differentiating
    is_float: Callable[[Any], bool]  # of a leaf that may be the framework's
    # (function from arrays to a list of them, arrays, cotangents) -> tangents, as gradrules does
    pull: Callable[[Function, list[Any], list[Any]], Sequence[Any]]


class _Foreign:
    """A function in a framework. It takes and returns containers."""

    def __init__(self, framework: Framework, function: Function, name: str, order: int = 0) -> None:
        self.framework, self.function, self.name, self.order = framework, function, name, order
        self.audit: Audit | None = None  # of an imported rule's function
        self.repeats: Repeats | None = None  # of a function whose value is the framework's too
        self.after: Function | None = None  # is given each call's arguments and result

    def __repr__(self) -> str:
        return f"<{self.name} in {self.framework.name}, derivative {self.order}>"

    def pulled(self, position: int) -> "_Foreign":
        """The function from the arguments and a cotangent to the tangent of one argument."""
        function = functools.partial(self._pull, position)
        pulled = _Foreign(self.framework, function, self.name, self.order + 1)
        if self.audit is not None:
            pulled.after = functools.partial(self._check, self.audit, position)
        return pulled

    def call(self, *args: object) -> Any:
        """On NumPy's values."""
        result = self.function(*map_leaves(self.framework.to_framework, args))
        result = map_leaves(self.framework.to_numpy, result)
        if self.repeats is not None:
            self.repeats.first(floats(args), floats(result))
        return result

    def _check(self, audit: Audit, position: int, given: Sequence[object], tangent: object) -> None:
        *args, g = given

        def value(parts: Sequence[Array]) -> list[Array]:
            moved = replaced(args, [position], [with_floats(args[position], parts)])
            return floats(_ordered(self.call(*moved), g))

        def pull(seeds: Sequence[Array]) -> list[Array]:
            return floats(self.pulled(position).call(*args, with_floats(g, seeds)))

        audit.check(
            Product(position, value, pull, floats(args[position]), floats(g), floats(tangent))
        )

    def _pull(self, position: int, *given: object) -> Any:
        *args, cotangent = given
        is_float = self.framework.is_float
        leaves, structure = flatten(args[position])
        moving = [i for i, leaf in enumerate(leaves) if is_float(leaf)]
        seeds = list(filter(is_float, flatten(cotangent)[0]))

        def outputs_at(*values: object) -> list[Any]:
            argument = structure.build(replaced(leaves, moving, values))
            result = _ordered(self.function(*replaced(args, [position], [argument])), cotangent)
            outputs = list(filter(is_float, result))
            found, expected = ([getattr(y, "shape", ()) for y in ys] for ys in (outputs, seeds))
            if found != expected:
                raise TangentError(
                    f"{self.name} in {self.framework.name} returns floats of shapes {found}, but "
                    f"the function whose rule it is returns {expected}. Make them agree."
                )
            if self.repeats is not None:
                peek = self.framework.peek
                self.repeats.again(floats(map_leaves(peek, args)), list(map(peek, outputs)))
            return outputs

        tangents = self.framework.pull(outputs_at, [leaves[i] for i in moving], seeds)
        return structure.build(replaced([None] * len(leaves), moving, tangents))


def _ordered(value: object, like: object) -> list[Any]:
    """The leaves of `value` in the order of `like`'s, since JAX sorts the keys of a dict."""
    if isinstance(value, dict) and isinstance(like, dict) and value.keys() == like.keys():
        return [leaf for key in like for leaf in _ordered(value[key], like[key])]
    if isinstance(value, (tuple, list)) and isinstance(like, (tuple, list)):
        if len(value) == len(like):
            return [leaf for pair in zip(value, like, strict=True) for leaf in _ordered(*pair)]
    return flatten(value)[0]


@primitive
def _run(foreign: _Foreign, *args: object) -> Any:
    framework = foreign.framework
    try:
        result = foreign.call(*args)
    except Exception as error:
        if not foreign.order or isinstance(error, (GradRulesError, Warning)):
            raise
        first_line = str(error).partition("\n")[0]
        raise NoRuleError(
            f"{framework.name} could not take a derivative of order {foreign.order} of "
            f"{foreign.name} ({type(error).__name__}: {first_line}). Write "
            f"it, and any custom rule of it, in operations that {framework.name} differentiates."
        ) from error
    if foreign.after is not None:
        foreign.after(args, result)
    return result


def _tangents(foreign: _Foreign, args: Sequence[Any], g: object) -> list[Thunk]:
    # One product for each tracked argument: the framework may lack the others' derivatives.
    return [Thunk(functools.partial(_run, foreign.pulled(i), *args, g)) for i in range(len(args))]


@grad(of=_run)
def _run_rule(foreign: _Foreign, *args: object) -> tuple[Any, Pullback]:
    return _run(foreign, *args), lambda g: (None, *_tangents(foreign, args, g))


class ImportedRule:
    """A library rule: the function's own value, with the derivatives of a framework's `fn`."""

    def __init__(self, framework: Framework, fn: Function) -> None:
        check_callable(fn, "rule_from")
        self.__name__ = f"rule_from({name_of(fn)})"
        self._foreign = _Foreign(framework, functools.partial(_with_keywords, fn), name_of(fn))
        self._foreign.audit = Audit(name_of(fn), framework.name)

    def __call__(self, f: Function, /, *args: Any, **kwargs: object) -> tuple[Any, Pullback]:
        foreign = self._foreign
        value = map_leaves(foreign.framework.to_numpy, f(*args, **kwargs))
        return value, lambda g: (own_tangent(f), *_tangents(foreign, (kwargs, *args), g)[1:])


def _with_keywords(fn: Function, kwargs: dict[str, Any], /, *args: object) -> Any:
    return fn(*args, **kwargs)


class ImportedBackend(Backend):
    """Has a framework differentiate functions that are written in it."""

    mode = "reverse"
    _framework: Framework

    def __repr__(self) -> str:
        return f"{type(self).__module__}.Backend()"

    def vjp(self, f: Function, /, *args: Any) -> tuple[Any, Pullback]:
        return Reverse().vjp(self._imported(f), *args)

    def _outer(self) -> Backend:
        return Reverse()  # which reaches the framework's derivative of its own pullback

    def _imported(self, f: Function) -> Function:
        def call(*args: object) -> Any:
            closure = _WithBoxesFirst(f)
            foreign = _Foreign(self._framework, closure, name_of(f))
            foreign.repeats = Repeats(foreign.name)
            return _run(foreign, *closure.boxes, *args)

        call.__qualname__ = name_of(f)
        return call


class _WithBoxesFirst:
    """`f`, taking first the tracked or traced values that it reaches, such as constant arguments.

    A framework cannot compute with those, and `prepare` has new ones at each replay. Its
    closure is put back as it was for each call, since a loop may have moved on by then.
    """

    _lock = new_lock()

    def __init__(self, f: Function) -> None:
        self._f, self._reachable = f, Reachable(f, watching=True)
        self._usage = Usage(self._reachable)
        self._variables: dict[Variable, Setting] = {}
        self.boxes: list[Box] = []
        for _, place, key, value in self._reachable.references:
            setting = Setting(place, key, value)
            if place is None or (id(place), key) in self._variables:
                continue
            is_cell = type(place) is CellType
            if is_cell and self._usage.assigns(setting):
                continue
            if (boxes := _boxes_in(value)) or is_cell:
                self._variables[id(place), key] = setting
                self.boxes += boxes

    def __call__(self, *values: object) -> Any:
        remaining, settings = iter(values), []
        for place, key, value in self._variables.values():
            if _boxes_in(value):
                value = map_leaves(lambda x: next(remaining) if isinstance(x, Box) else x, value)
            settings.append(Setting(place, key, value))
        with self._lock:
            changed = [s for s in settings if load(s.place, s.key) is not s.value]
            with Rebinding(self._f, self._reachable, self._usage, changed) as f:
                return f(*remaining)


def _boxes_in(value: object) -> list[Box]:
    try:
        return [leaf for leaf in flatten(value)[0] if isinstance(leaf, Box)]
    except ArgumentError:  # it contains itself, so the walk has found any box by another variable
        return []
