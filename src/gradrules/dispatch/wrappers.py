"""What the decorators return: callables that look like the original and send calls to rules."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import wrapt

from gradrules.arrays.loans import is_array, was_overwritten
from gradrules.arrays.overwritten import intercepted, note_write, standing_for
from gradrules.arrays.plain_calls import call_with_tidy_arrays
from gradrules.callstack import frame_package, outside_frame
from gradrules.core.containers import COMMON_LEAVES, PLAIN_LEAVES, flatten, open_container
from gradrules.core.frameworks import bridge_among
from gradrules.core.levels import concrete, holds_tracked, live_traces, recording_trace, top_trace
from gradrules.core.operands import unbox_objects
from gradrules.core.operation import operation
from gradrules.core.stopping import stopped
from gradrules.core.telling import tell
from gradrules.core.values import Function
from gradrules.custom.foreign import call_untracked
from gradrules.custom.rule import Rule
from gradrules.dispatch.library import add_rule, default_library, rules_for
from gradrules.dispatch.lookup import RuleSet
from gradrules.dispatch.methods import way_to_rules
from gradrules.dispatch.unwrapping import HasRules
from gradrules.errors import ArgumentError, name_of


class Wrapper(wrapt.CallableObjectProxy):  # type: ignore[type-arg]
    """It passes every attribute on to the function, except those whose names begin `_self_`."""

    def __init__(self, function: Function, module: str | None) -> None:
        super().__init__(function)
        self._self_function = function
        self._self_module = module  # where the user made it, and so where it may have a name

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # If it passed for a function, cloudpickle would pickle the function and drop the wrapper.
        return type(self)

    def __repr__(self) -> str:
        return f"<gradrules {type(self).__name__.lower()} of {self._self_function!r}>"

    def __eq__(self, other: object) -> bool:
        # JAX keys its caches by equality, and would reuse what it traced through the bare function,
        # without the rules. Only the frame tells its question from a user's.
        if self is not other and frame_package(outside_frame()) == "jax":
            return False
        return self is other or bool(self._self_function == other)

    __hash__ = wrapt.CallableObjectProxy.__hash__

    def __get__(self, instance: Function, owner: object = None) -> Function:
        binds = instance is not None and hasattr(type(self._self_function), "__get__")
        return types.MethodType(self, instance) if binds else self

    def __copy__(self) -> Function:
        return self

    def __deepcopy__(self, memo: object) -> Function:
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """By name where an import finds it; else by value, as far as the pickler is able."""
        module, name = self._self_module, self._name_in_module()
        if name is not None and module != "__main__":
            return imported_by_name, (module, name), _Constant(self._state(beyond=module))
        if name is None:
            return _blank, (type(self),), _Constant(self._state(beyond=None))
        # pickle finds `carrier` by name in the other process's __main__, as it does any function
        # there. cloudpickle instead copies it, with the state in its closure.
        state = self._state(beyond=None)

        def carrier() -> Any:
            return state

        carrier.__module__, carrier.__qualname__ = "__main__", f"{name}._self_carrier"
        self._self_latest_carrier = carrier
        return _blank, (type(self),), carrier

    @property
    def _self_carrier(self) -> Any:
        return getattr(self, "_self_latest_carrier", None) or _Constant(self._state(beyond=None))

    def _name_in_module(self) -> str | None:
        module = sys.modules.get(self._self_module or "")
        qualified = getattr(self._self_function, "__qualname__", "")
        for name in (qualified, *getattr(module, "__dict__", ())):
            if look_up(module, name) is self:
                return name
        return None

    def _state(self, beyond: str | None) -> Any:
        return None if beyond else (self._self_function, self._self_module)

    def __setstate__(self, carrier: Function) -> None:
        if (state := carrier()) is not None:
            Wrapper.__init__(self, *state)


class _Constant:
    """A carrier of state that any pickler can take."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self) -> Any:
        return self.value


def look_up(module: object, name: str) -> object:
    found = module
    for part in name.split("."):
        found = getattr(found, part, None)
    return found.__func__ if isinstance(found, types.MethodType) else found


def imported_by_name(module: str, name: str) -> Any:
    return look_up(importlib.import_module(module), name)


def _blank(cls: Any) -> Any:
    wrapper = cls.__new__(cls)
    Wrapper.__init__(wrapper, _blank, None)
    return wrapper


class Primitive(Wrapper, HasRules):
    __slots__ = ("_self_call",)

    def __init__(self, function: Function, module: str | None) -> None:
        super().__init__(function, module)
        self._join_rules()

    def _join_rules(self) -> None:
        """Make `_self_call`. It is a closure, since reading the proxy's attributes is slow."""
        self._self_rules = rules = RuleSet.of(operation(self._self_function))
        if rules.public is rules.op.function and not rules.op.is_numpy:
            rules.public = self
        function = self._self_function
        call_rules = way_to_rules(rules, lambda method: Primitive(method, None))

        def call(*args: object, **kwargs: Any) -> Any:
            for arg in (*args, *kwargs.values()) if kwargs else args:
                if type(arg) not in usual:  # it may be, or hold, a value of another framework
                    if (bridge := bridge_among((*fields, *args, *kwargs.values()))) is None:
                        break
                    if fields:
                        check_no_writes(self, args, kwargs)
                        return bridge.call(with_fields, (function, *args), kwargs)
                    return bridge.call(self, args, kwargs)
            if not live_traces:
                for arg in (*args, *kwargs.values()) if kwargs else args:
                    is_tidy = arg.flags.carray if type(arg) is np.ndarray else type(arg) in plain
                    if not (is_tidy or is_numpy):
                        result = call_with_tidy_arrays(function, args, kwargs)
                        break
                else:
                    result = function(*args, **kwargs) if kwargs else function(*args)
                if type(result) not in plain and bridge_among((result,)) is not None:
                    _tell_of_bypass(function)
                return result
            if is_numpy:
                return function(*map(unbox_objects, args), **kwargs)
            return call_rules(args, kwargs)

        def with_fields(callee: Function, /, *args: object, **kwargs: Any) -> Any:
            return rules.call(args, kwargs, callee)

        # A function that is a dataclass instance may hold a framework's values itself.
        fields = () if open_container(function) is None else (function,)
        usual, plain = set() if fields else COMMON_LEAVES, PLAIN_LEAVES
        is_numpy, self._self_call = rules.op.is_numpy, call

    def _state(self, beyond: str | None) -> Any:
        """With `beyond`, only what importing that module does not declare again."""
        rules = self._self_rules

        def carried(candidates: Sequence[Any]) -> list[Any]:
            return [r for r in candidates if getattr(r.function, "__module__", "") != beyond]

        own, defaults = carried(rules.rules), carried(rules_for(rules.op, None))
        return super()._state(beyond), own, defaults, rules.is_own_rule, rules.mutates

    def __setstate__(self, carrier: Function) -> None:
        base, own, defaults, is_own_rule, mutates = carrier()
        super().__setstate__(_Constant(base))
        self._join_rules()
        rules = self._self_rules
        rules.is_own_rule = is_own_rule
        rules.set_mutates(mutates)
        for rule in own:
            rules.add(rule)
        for rule in defaults:
            add_rule(default_library, rules.op, rule)


def all_rules(primitive: Primitive) -> list[Rule]:
    """Its declared rules, and those that they import."""
    op, rules = primitive._self_rules.op, primitive._self_rules.rules
    return rules + [
        r for stub in rules if stub.kind == "import" for r in rules_for(op, stub.source)
    ]


def is_elementwise(function: object) -> bool:
    """Whether it is a primitive that is a ufunc or has a `scalar_rule`, and none that is opaque."""
    if not isinstance(function, Primitive):
        return False
    rules, inner = all_rules(function), function._self_function
    if any(rule.opaque for rule in rules):
        return False
    is_ufunc = type(inner) is np.ufunc and inner.signature is None
    return is_ufunc or any(rule.kind == "scalar" for rule in rules)


def _tell_of_bypass(function: Function) -> None:
    tell(
        f"{name_of(function)} returned a value that another framework is following, but none was "
        "among its arguments. So its rule is not used for what came from an object or a closure",
        "Pass that value as an argument, or make the object a dataclass.",
    )


# A slot as __call__ calls what it holds. A method would reach for attributes through the proxy.
Primitive.__call__ = vars(Primitive)["_self_call"]  # type: ignore[method-assign]


def innermost(f: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The function that a call is only passed on to, with the arguments that it will get."""
    while type(f) is not Primitive:
        if type(f) is functools.partial:
            f, args, kwargs = f.func, (*f.args, *args), f.keywords | kwargs
        elif type(f) is types.MethodType:
            f, args = f.__func__, (f.__self__, *args)
        elif isinstance(f, Wrapper):
            f = f._self_function
        elif type(inspect.getattr_static(type(f), "__call__", None)) is Primitive:
            f = f.__call__
        else:
            break
    return f, args, kwargs


def check_no_writes(f: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """A bridge gives a function copies, so what a primitive writes into those would be lost."""
    f, args, kwargs = innermost(f, args, kwargs)
    if type(f) is Primitive and f._self_rules.mutates:
        targets = f._self_rules.mutated_in(args, kwargs)
        if names := ", ".join(str(name) for name, x in targets.items() if x is not None):
            raise ArgumentError(
                f"{name_of(f)} writes into {names}, but it gets only copies of another "
                f"framework's values. Call it in a function that returns {names} afterwards, and "
                "give that function to the bridge's export."
            )


class Nondifferentiable(Wrapper):
    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if (bridge := bridge_among((*args, *kwargs.values()))) is not None:
            return bridge.call(self, *stopped((args, kwargs)))
        if not live_traces:
            result = call_with_tidy_arrays(self._self_function, args, kwargs)
            # A framework's values may have come in through an object or a closure.
            return result if bridge_among((result,)) is None else stopped(result)
        tracked: list[object] = []
        copies: list[object] = []

        def constant(value: object) -> object:
            if not holds_tracked(value):
                return stopped(value)
            leaves, structure = flatten(value)
            tracked.extend(leaves)
            copies.extend(constants := list(map(stopped, leaves)))
            return structure.build(constants)

        args, kwargs = tuple(map(constant, args)), {k: constant(v) for k, v in kwargs.items()}
        pairs = [(x, copy) for x, copy in zip(tracked, copies, strict=True) if copy is not x]
        with intercepted([copy for _, copy in pairs]) as writes:
            top = top_trace(flatten((args, kwargs))[0]) or recording_trace()
            if top is None:
                result = call_untracked(self._self_function, args, kwargs)
            else:
                result = top.process_primitive(self, args, kwargs)
        for original, copy in pairs:
            is_plain = type(copy) is np.ndarray and is_array(original)
            if is_plain and was_overwritten(copy, concrete(original)):
                note_write(original, copy, name_of(self._self_function), None)
        for original, contents in standing_for(writes, copies, tracked):
            note_write(original, contents, name_of(self._self_function), None)
        return result
