"""The one kind of change that a pullback does see: a switch that is set for the reverse pass."""

from __future__ import annotations

import dis
import itertools

from gradrules.core.levels import this_thread
from gradrules.core.mentions import nested_code
from gradrules.core.reachable import MISSING, Reachable, load
from gradrules.core.rebinding import Setting, Usage
from gradrules.core.values import Function
from gradrules.custom.items import Contents, Items

_FLAGS = (bool, str, type(None))


def _may_be_switch(value: object) -> bool:
    """An empty container is an output, which the caller may exchange for another."""
    return type(value) in _FLAGS or (type(value) in (list, dict) and not value)


class Switches:
    """The flags that were still the same when the differentiated function returned.

    A flag that the function or the rule changes is state like any other, and is restored.
    """

    def __init__(self, flags: list[Setting], contents: list[Contents], rule: Function) -> None:
        self._flags, self._contents, self._rule = flags, contents, rule
        self._unchanged: set[tuple[int, object]] = set()
        self._final: dict[int, Contents] = {}
        self._final_items: dict[int, Items] = {}

    @classmethod
    def among(
        cls, reachable: Reachable, contents: list[Contents], rule: Function
    ) -> Switches | None:
        flags = []
        for _, place, key, value in reachable.references:
            if (contents or type(value) in _FLAGS) and place is not None and _may_be_switch(value):
                flags.append(Setting(place, key, value))
        if not (flags or contents) or not this_thread.traces:
            return None
        switches, trace = cls(flags, contents, rule), this_thread.traces[-1]
        if trace.mode == "reverse":  # forward mode has no later pass
            trace.at_end.append(switches._note_end)
        return switches

    def _note_end(self) -> None:
        self._unchanged = {(id(p), key) for p, key, old in self._flags if load(p, key) is old}
        self._final = {id(c.container): Contents.of(c.container) for c in self._contents}

    def is_one(self, place: object, key: object, old: object) -> bool:
        """Of a variable or an item that no longer holds `old`."""
        if (id(place), key) in self._unchanged:
            return not Usage(Reachable(self._rule)).assigns(Setting(place, str(key), old))
        if id(place) not in self._final or not (old is MISSING or _may_be_switch(old)):
            return False
        final = self._final[id(place)]
        if old is MISSING:
            return final.is_empty and not self._assigns_item(key)
        if id(place) not in self._final_items:
            self._final_items[id(place)] = final.items()
        return self._final_items[id(place)].get(key, MISSING) is old and not self._assigns_item(key)

    def _assigns_item(self, key: object) -> bool:
        return any(
            this.argval == key and following.opname == "STORE_SUBSCR"
            for function in Reachable(self._rule).functions
            for code in nested_code(function.__code__)
            for this, following in itertools.pairwise(dis.get_instructions(code))
        )
