"""The one kind of change that a pullback does see: a switch that is set for the reverse pass."""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Sequence

from gradrules.core.levels import this_thread
from gradrules.core.mentions import nested_code
from gradrules.core.reachable import MISSING, Reachable, load
from gradrules.core.rebinding import Setting, Usage
from gradrules.core.values import Function
from gradrules.custom.items import Contents, differences

FLAGS = {bool, str, type(None)}


def _is_flag(value: object) -> bool:
    """An empty container is an output, which the caller may exchange for another."""
    return type(value) in FLAGS or (type(value) in (list, dict) and not value)


def flags_at_end(reachable: Reachable, contents: Sequence[Contents]) -> Sequence[Setting]:
    """A list that will hold the flags which are still the same when the function returns.

    A flag that the function or the rule changes is state like any other, and is restored.
    """
    flags = []
    for _, place, key, value in reachable.references:
        if (type(value) in FLAGS or (contents and _is_flag(value))) and place is not None:
            flags.append(Setting(place, key, value))
    if not (flags or contents) or not this_thread.traces:
        return ()
    trace = this_thread.traces[-1]
    unchanged: list[Setting] = []
    if trace.mode == "reverse":  # forward mode has no later pass
        for past in contents:
            past.note_at_end(trace)
        if flags:
            trace.at_end.append(functools.partial(_note_unchanged, flags, unchanged))
    return unchanged


def _note_unchanged(flags: list[Setting], unchanged: list[Setting]) -> None:
    unchanged += [flag for flag in flags if load(flag.place, flag.key) is flag.value]


def is_switch(setting: Setting, flags: Sequence[Setting], rule: Function) -> bool:
    """Of a variable that has been assigned since. `flags` are from `flags_at_end`."""
    is_late = any(flag.place is setting.place and flag.key == setting.key for flag in flags)
    return is_late and not Usage(Reachable(rule)).assigns(setting)


def switched_items(past: Contents, rule: Function) -> set[object]:
    """The keys of the switches in a container that has changed. An empty one is all switches."""
    if past.final is None:
        return set()
    old, final, now = past.items(), past.items(final=True), Contents(past.container).items()
    keys = {
        key
        for key, before, _ in differences(final, now)
        if old.get(key, MISSING) is before and (_is_flag(before) or not final)
    }
    return keys and keys - _assigned_keys(rule)


def _assigned_keys(rule: Function) -> set[object]:
    return {
        this.argval
        for function in Reachable(rule).functions
        for code in nested_code(function.__code__)
        for this, following in itertools.pairwise(dis.get_instructions(code))
        if following.opname == "STORE_SUBSCR" and type(this.argval) in (str, int)
    }
