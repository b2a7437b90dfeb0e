"""A class as a primitive."""

from __future__ import annotations

import inspect
from typing import Any

from gradrules.core.frameworks import bridge_among
from gradrules.core.levels import holds_tracked, live_traces
from gradrules.core.operation import operation
from gradrules.dispatch.lookup import RuleSet


class Construction:
    """A class's `__new__`, which sends calls with tracked values to the class's rules.

    Wrapping the class instead would break `type(x) is C`, `match` and the pickling of instances.
    """

    def __init__(self, cls: Any) -> None:
        self._cls, self._new = cls, cls.__new__
        self._built: set[int] = set()  # instances from a rule, on which __init__ must not run

    @staticmethod
    def hook(cls: Any) -> None:
        if not isinstance(cls.__new__, Construction) or cls.__new__._cls is not cls:
            cls.__new__ = staticmethod(Construction(cls))

    def __getstate__(self) -> Any:
        return self._cls, self._new, self._built, RuleSet.of(operation(self._cls)).rules

    def __setstate__(self, state: Any) -> None:
        self._cls, self._new, self._built, rules = state
        for rule in rules:
            RuleSet.of(operation(self._cls)).add(rule)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._cls.__init__ if self._new is object.__new__ else self._new)

    def __call__(self, cls: Any, /, *args: Any, **kwargs: object) -> Any:
        is_own = cls is self._cls  # a subclass has its own rules, or none
        if is_own and (bridge := bridge_among((*args, *kwargs.values()))) is not None:
            value = bridge.call(cls, args, kwargs)
        elif is_own and live_traces and holds_tracked((args, kwargs)):
            value = RuleSet.of(operation(cls)).call(args, kwargs)
        elif self._new is object.__new__:
            return self._new(cls)
        else:
            return self._new(cls, *args, **kwargs)
        if isinstance(value, cls):
            self._skip_init(value)
        return value

    def _skip_init(self, instance: Any) -> None:
        """Keep Python from calling `__init__` on an instance that a rule has finished.

        It is wrapped only now, because a `@dataclass` above `@primitive` would not replace a
        wrapper that was there before.
        """
        init, built = type(instance).__init__, self._built
        if init is object.__init__:
            return
        if getattr(init, "_gradrules_skips", None) is not built:

            def __init__(self: object, /, *args: Any, **kwargs: Any) -> None:
                if id(self) in built:
                    built.discard(id(self))
                else:
                    init(self, *args, **kwargs)

            vars(__init__).update(_gradrules_skips=built, __wrapped__=init)
            type(instance).__init__ = __init__
        built.add(id(instance))
