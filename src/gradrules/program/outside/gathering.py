"""The generated function that reads everything again, before a replay.

The source holds only names made here. Every holder and key is looked up in its namespace.
"""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Sequence
from types import CellType
from typing import Any

import numpy as np

from gradrules.core.reachable import MISSING, load
from gradrules.program.outside import comparing, contents
from gradrules.program.outside.reads import Care, Read, argument, attribute, code_of, item, itself

# The values that were asked for, and a variable that has changed though it is not followed.
Gathered = tuple[Sequence[Any], Read | None]
# It takes the arguments that are objects, and gives None if the trace does not fit them.
Gather = Callable[[Sequence[object]], Gathered | None]
NOTHING_NEW: Gathered = ((), None)
_CALLS, _SECONDS = 20, 1.0


def compile_gather(reads: Sequence[Read], wanted: Sequence[Read], is_all: bool) -> Gather:
    """With `is_all`, a replay needs nothing else, and NOTHING_NEW says that it may go ahead."""
    writer = _GatherWriter()
    for read in sorted(reads, key=lambda read: -read.care):
        writer.add(read)
    values = "".join(f"{writer.results[read]}, " for read in wanted)
    unchanged = "NOTHING_NEW" if is_all and not wanted else "(values, None)"
    lines = ["def gather(objects):", *writer.lines[Care.FOLLOWED], f" values = ({values})"]
    if writer.spreads:
        lines += [" thorough = schedule.is_due()"]
    lines += writer.lines[Care.WATCHED]
    if writer.lines[Care.SPREAD]:
        lines += [f" if not thorough: return {unchanged}", *writer.lines[Care.SPREAD]]
    source = "\n".join([*lines, f" return {unchanged}"])
    exec(compile(source, "<gradrules replay>", "exec"), writer.namespace)
    return writer.namespace["gather"]  # type: ignore[return-value]


class _Schedule:
    """When large values are compared: at first in each call, then after both calls and time."""

    def __init__(self) -> None:
        self._calls, self._next_call, self._next_time = 0, 0, 0.0

    def is_due(self) -> bool:
        self._calls += 1
        if self._calls < self._next_call or (now := time.monotonic()) < self._next_time:
            return False
        if self._calls > _CALLS:
            self._next_call, self._next_time = self._calls + _CALLS, now + _SECONDS
        return True


class _GatherWriter:
    def __init__(self) -> None:
        self.namespace: dict[str, object] = {"__name__": __name__, "schedule": _Schedule()}
        self.namespace |= {"MISSING": MISSING, "NOTHING_NEW": NOTHING_NEW}
        self.spreads = False
        self.lines: dict[Care, list[str]] = {care: [] for care in Care}
        self.results: dict[Read, str] = {}
        self._names: dict[Read, str] = {}

    def _constant(self, value: object) -> str:
        self.namespace[name := f"c{len(self.namespace)}"] = value
        return name

    def add(self, read: Read) -> None:
        if read.place.loader is itself and read.kept is None:
            self._names[read] = self.results[read] = self._constant(read.value)
            return
        name = self._names[read] = self.results[read] = f"v{len(self._names)}"
        self.spreads |= read.care is Care.SPREAD
        outcome = "None" if read.care is Care.FOLLOWED else f"values, {self._constant(read)}"
        lines = self.lines[read.care]
        if type(read.place.holder) is CellType:  # inline, where a call would be most of the cost
            lines.append(f" try: {name} = {self._constant(read.place.holder)}.cell_contents")
            lines.append(f" except ValueError: {name} = MISSING")
        else:
            lines.append(f" {name} = {self._loaded(read)}")
        lines += [f" if {test}: return {outcome}" for test in self._differences(read, name)]

    def _loaded(self, read: Read) -> str:
        loader, holder, key = read.place
        if loader is argument:
            return f"objects[{key:d}]"
        if loader is itself:
            return self._constant(holder)
        source = self._constant(holder) if read.parent is None else self._names[read.parent]
        if loader is code_of:
            old, load_code = self._constant(read.value), self._constant(loader)
            return f"{old} if {source}.__code__ is {old} else {load_code}({source}, None)"
        if loader is load and isinstance(holder, type):
            return f"{self._constant(vars(holder))}.get({self._constant(key)}, MISSING)"
        if type(holder) is dict and loader in (item, load):
            return f"{source}.get({self._constant(key)}, MISSING)"
        if loader is attribute and read.value is not MISSING and _has_plain_lookup(holder):
            return f"getattr({source}, {self._constant(key)}, MISSING)"
        return f"{self._constant(loader)}({source}, {self._constant(key)})"

    def _differences(self, read: Read, name: str) -> list[str]:
        """Tests of the variable `name`, any of which says that the trace does not fit it."""
        c, value = self._constant, read.value
        if (first := read.same_as) is not None:
            test = f"{name} is not {self._names.get(first) or c(value)}"
            if read.care is not Care.FOLLOWED and first.kept is not None:
                test += f" and not {c(comparing.comparison(value))}({name}, {c(first.kept)})"
            return [test]
        tests = [self._other_form(read, name)] if read.is_input else []
        tests += [f"{name} is not {c(value)}"] if read.is_pinned else []
        if read.is_fixed and read.kept is not None:
            tests.append(self._other_contents(read, name))
        elif read.is_fixed:
            tests.append(
                f"{name} is not {c(value)} and not {c(comparing.same)}({name}, {c(value)})"
            )
        return tests or [f"type({name}) is not {c(type(value))}"]

    def _other_form(self, read: Read, name: str) -> str:
        c, value = self._constant, read.value
        test = f"type({name}) is not {c(type(value))}"
        if type(value) is np.ndarray:
            return f"{test} or {name}.shape != {c(value.shape)} or {name}.dtype != {c(value.dtype)}"
        if type(value) in contents.FLOATS:
            self.results[read] = f"{c(np.result_type(value).type)}({name})"
            return test
        self.results[read] = f"n{name}"
        return f"(n{name} := {c(comparing.numbers_like)}({name}, {c(read.kept)})) is None"

    def _other_contents(self, read: Read, name: str) -> str:
        c, value = self._constant, read.value
        test = f"not {c(comparing.comparison(value))}({name}, {c(read.kept)})"
        if comparing.is_large(value) and read.care is Care.WATCHED:
            self.spreads = True
            return f"(thorough or {name} is not {c(value)}) and {test}"
        if type(value) is np.ndarray and not comparing.is_large(value):
            quick = (
                f"{name} is not {c(value)} or {name}.tobytes() != {c(read.kept.tobytes())} "
                f"or {name}.shape != {c(read.kept.shape)}"
            )
            return f"({quick}) and {test}"
        return test


def _has_plain_lookup(holder: object) -> bool:
    kind = type(holder)
    is_compiled = not inspect.isfunction(kind.__getattribute__)
    return is_compiled and not hasattr(kind, "__getattr__")
