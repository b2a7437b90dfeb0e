"""Noticing the values that another framework is differentiating or tracing.

Left alone, the framework would go through a primitive's body and drop its rule.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from gradrules.callstack import PACKAGE
from gradrules.core.containers import COMMON_LEAVES
from gradrules.core.forms import form_of
from gradrules.core.values import Function


class Bridge(NamedTuple):
    """What a framework does for a call that has its values among the arguments."""

    call: Callable[[Function, Sequence[Any], dict[str, Any]], Any]  # as `export(f)` does
    stop: Callable[[Any], Any]  # `stop_gradient` of one leaf


# Extension point for `bridges`. By a framework's module: what gives its bridge, for a leaf that
# the framework is following. Each is asked only while that module is loaded.
finders: dict[str, Callable[[object], Bridge | None]] = {}


def bridge_of(leaf: object) -> Bridge | None:
    if type(leaf) not in COMMON_LEAVES:
        for module, find in finders.items():
            if module in sys.modules and (bridge := find(leaf)) is not None:
                return bridge
    return None


def bridge_among(values: Iterable[object]) -> Bridge | None:
    """The bridge of any leaf. Unlike `flatten`, this takes containers of any depth, and cycles."""
    if sys.modules.keys().isdisjoint(finders):
        return None
    if "torch._dynamo" in sys.modules:
        hide_from_torch_compile()
    waiting = list(values)
    opened: dict[int, object] = {}
    while waiting:
        kind: type = type(value := waiting.pop())
        if kind in COMMON_LEAVES or id(value) in opened:
            continue
        if (form := form_of(kind)) is not None:
            opened[id(value)] = value
            if not COMMON_LEAVES.issuperset(map(type, parts := list(form.contents(value)))):
                waiting += parts
        elif (bridge := bridge_of(value)) is not None:
            return bridge
    return None


_is_hidden = False


def hide_from_torch_compile() -> None:
    """It would compile our own frames, slowly and with warnings."""
    global _is_hidden
    rules = sys.modules.get("torch._dynamo.trace_rules")
    if not _is_hidden and (skip := getattr(rules, "add", None)) is not None:
        skip(PACKAGE)
        _is_hidden = True
