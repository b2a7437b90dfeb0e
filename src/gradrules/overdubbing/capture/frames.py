"""The variables of interpreted functions, and frames that stand for them on the real stack."""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType
from typing import Any

from gradrules.core.reachable import MISSING, load
from gradrules.core.values import Function
from gradrules.overdubbing import reading
from gradrules.overdubbing.capture import containers
from gradrules.overdubbing.capture.flow import new_variable
from gradrules.overdubbing.capture.state import Capture, Either, Spot
from gradrules.program.regions.tracer import Uncapturable

_CALL = (lambda function, args: function(*args)).__code__


@functools.lru_cache(maxsize=4096)
def _code_at(path: str, line: int, name: str) -> CodeType:
    return _CALL.replace(co_filename=path, co_firstlineno=line, co_name=name, co_qualname=name)


@dataclass
class FunctionText:
    """Where a function's text is, and what its names mean that are not its own."""

    path: str
    name: str
    scope: dict[str, Any]
    closure: dict[str, CellType]

    def run_at(self, line: int, function: Function, *args: object) -> Any:
        """Call a function from that line, for all that looks at the stack to name the user's."""
        return FunctionType(_code_at(self.path, line, self.name), self.scope)(function, args)


class Frame:
    """A call, or a comprehension inside one. `parent` has the variables that it closes over."""

    def __init__(
        self,
        capture: Capture,
        source: FunctionText,
        names: Sequence[str],
        parent: Frame | None = None,
    ) -> None:
        self.capture, self.source, self.parent = capture, source, parent
        self.cells = {name: capture.made(CellType()) for name in names}
        self.first_argument: object = None  # for `super()`
        self.is_closed_over = False
        # Whether the rest of the block is skipped, the loop is left, and the function.
        self.skips, self.breaks, self.returns = (new_variable(capture, False) for _ in range(3))
        self.result = new_variable(capture)

    def own_cell(self, name: str) -> CellType | None:
        if name in self.cells or self.parent is None:
            return self.cells.get(name)
        return self.parent.own_cell(name)

    def holder(self, name: str) -> tuple[Any, bool]:
        """The cell or the globals of a variable, and whether it is older than the prepared call."""
        if (cell := self.own_cell(name)) is not None:
            return cell, False
        if (cell := self.source.closure.get(name)) is not None:
            return cell, id(cell) not in self.capture.outside.born
        return self.source.scope, True

    def spot(self, name: str, counts: bool = False) -> Spot:
        holder = self.holder(name)[0]
        return self.capture.spot(
            holder, "variable", None if type(holder) is CellType else name, counts
        )

    def load(self, name: str) -> Any:
        holder, is_outside = self.holder(name)

        def real() -> object:
            if is_outside:
                return reading.load_variable(holder, name, self.source.scope)
            return load(holder, name)

        value = containers.held(self.capture, self.spot(name), real)
        if value is MISSING and holder is self.source.scope:
            builtins = holder.get("__builtins__", __builtins__)
            value = (builtins if type(builtins) is dict else vars(builtins)).get(name, MISSING)
        if type(value) is Either and value.absent is MISSING:
            self.capture.tracer.require(self.capture.scalar(value.flag), f"{name} has no value")
            return value.value
        if value is MISSING:
            raise Uncapturable(f"{name} has no value")
        return value

    def store(self, name: str, value: object) -> None:
        holder, is_outside = self.holder(name)
        if is_outside:
            raise Uncapturable(f"it assigns to {name}, which outlasts the call")
        containers.assign(self.capture, self.spot(name), value, lambda: load(holder, name))

    def forget(self) -> None:
        """Once it has ended, its variables need not be joined."""
        spots = [self.skips, self.breaks, self.returns, self.result]
        spots += (
            [] if self.is_closed_over else [Spot(id(c), "variable") for c in self.cells.values()]
        )
        for spot in spots:
            self.capture.values.pop(spot, None)


@dataclass(eq=False)
class Definition:
    """A function that interpreted code has defined, or a real one with its source."""

    node: ast.FunctionDef | ast.Lambda
    source: FunctionText
    parent: Frame | None
    defaults: Sequence[Any] = ()
    keyword_defaults: dict[str, Any] = field(default_factory=dict)

    def arguments(
        self, capture: Capture, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        given = self.node.args
        names = [arg.arg for arg in (*given.posonlyargs, *given.args)]
        keywords = [arg.arg for arg in (*given.args, *given.kwonlyargs)]
        found = dict(zip(names, args, strict=False))
        extra = {name: value for name, value in kwargs.items() if name not in keywords}
        is_twice = any(name in found for name in kwargs.keys() - extra.keys())
        if is_twice or (extra and not given.kwarg) or (args[len(names) :] and not given.vararg):
            raise TypeError("the arguments do not fit the function")
        defaults = dict(zip(reversed(names), reversed(self.defaults), strict=False))
        found = defaults | self.keyword_defaults | found
        found.update({name: value for name, value in kwargs.items() if name not in extra})
        if not found.keys() >= {*names, *keywords}:
            raise TypeError("an argument is missing")
        if given.vararg:
            found[given.vararg.arg] = tuple(args[len(names) :])
        if given.kwarg:
            found[given.kwarg.arg] = containers.built(capture, dict, dict(extra.items()))
        return found
