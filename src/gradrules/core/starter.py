"""The error for a call that has no rule, with code to paste that gives it a first one."""

from __future__ import annotations

import ast
import itertools
import re
import sys
from _ctypes import CFuncPtr
from collections.abc import Sequence
from types import FrameType, FunctionType

from gradrules.callstack import PACKAGE, is_ours, is_users_frame, stack
from gradrules.core.call_sites import UNKNOWN, CallSite
from gradrules.core.callees import (
    BUILT_IN,
    converts,
    is_extension,
    is_from,
    is_glue,
    is_pointer,
    is_wrapper,
)
from gradrules.core.transformed import Transformed
from gradrules.errors import name_of

Frames = Sequence[tuple[FrameType, int]]  # each with its instruction's offset, the innermost first
_OPERATOR = "Partial.__call__"  # where every operator calls the function that it was given


def given_function(frame: FrameType) -> object:
    """What an operator was given, if this is the frame in which it calls that."""
    if not is_ours(frame) or frame.f_code.co_qualname != _OPERATOR:
        return UNKNOWN
    function = frame.f_locals["self"].f
    while issubclass(type(function), Transformed) and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


def makes_argument(site: CallSite, call: ast.Call) -> bool:
    """Whether a call is like `c_double(x)`, `(c_double * 3)(*x)` or `x.ctypes.data_as(p)`."""
    callee = call.func.left if isinstance(call.func, ast.BinOp) else call.func
    if isinstance(callee, ast.Attribute) and getattr(callee.value, "attr", None) == "ctypes":
        return True
    return converts(site.value(callee))


class Starter:
    """The user's part in a call. `frames` are those of a traceback, which lie inside the stack."""

    def __init__(self, frames: Frames = ()) -> None:
        callers = itertools.dropwhile(lambda frame: frame.f_globals is globals(), stack())
        frames = [*frames, *[(frame, frame.f_lasti) for frame in callers]]
        users = (i for i, (f, _) in enumerate(frames) if is_users_frame(f) and not is_extension(f))
        others = (i for i, (frame, _) in enumerate(frames) if not is_ours(frame))
        index = next(itertools.chain(users, others), len(frames) - 1)
        self._site = site = CallSite(*frames[index])
        inner = [frame for frame, _ in frames[:index]]
        self._is_direct = all(is_ours(f) or is_extension(f) or is_glue(f) for f in inner)
        given = next((f for f in map(given_function, inner) if f is not UNKNOWN), UNKNOWN)
        self._is_given = given is not UNKNOWN
        self._callee = given if self._is_given else site.callee
        self._written: str | None = None  # the callee, unless it is only a helper such as `map`
        self.routine: str | None = None  # the compiled code, if it is the user who names it
        if self._is_given:
            self._written = site.spelling(given) or re.sub(r"[^\w.]", "", name_of(given))
        elif site.call is None or makes_argument(site, site.call):
            called = (call for call in site.calls_around() if not makes_argument(site, call))
            if (call := next(called, None)) is not None and not _is_helper(site.value(call.func)):
                self.routine = ast.unparse(call.func)
        elif not _is_helper(self._callee):
            self._written = ast.unparse(site.call.func)
        if self._is_direct and self._written is not None:
            self.routine = self._written

    def message(self, name: str, why: str = "it is compiled", is_whole: bool = True) -> str:
        """`name` serves if the user's line has none. `is_whole` says that the call takes every
        tracked value as an argument, so that a rule for it alone will do.
        """
        name = (is_whole and self.routine) or name
        return f"{name} has no derivative rule, and {why}. {self.advice(is_whole)}"

    def advice(self, is_whole: bool = True) -> str:
        gr = self._site.variable(sys.modules[PACKAGE])
        lines = [] if gr else [f"import {PACKAGE} as gr", ""]
        gr = gr or "gr"
        how, definition = self._placement(is_whole)
        lines += [f"@{gr}.grad_from_rule(rule={gr}.finite_difference_rule())", *definition]
        code = "\n".join(f"    {line}".rstrip() for line in lines)
        return (
            f"To give it a rule, {how}:\n\n{code}\n\nThat rule needs nothing but calls. For an "
            f"exact and quick one, use @{gr}.grad or @{gr}.scalar_rule. If no derivative should "
            f"flow through the call, pass {gr}.stop_gradient(x)."
        )

    def _placement(self, is_whole: bool) -> tuple[str, list[str]]:
        """Where the decorator goes, and the def to go under it if that is a new one."""
        if self._is_given or (is_whole and self._returns_its_result()):
            last = str(self._written).rpartition(".")[2]
            new = f"{last}_with_rule" if last.isidentifier() else "with_rule"
            return f"define this before that line, and use {new} in place of {self._written}", [
                f"def {new}(*args, **kwargs):",
                f"    return {self._written}(*args, **kwargs)",
            ]
        function = self._site.function
        if isinstance(function, ast.Lambda):
            return "define this, and use with_rule in place of the lambda", [
                f"def with_rule({ast.unparse(function.args)}):",
                f"    return {ast.unparse(function.body)}",
            ]
        around = function.name if function is not None else self._site.frame.f_code.co_name
        where = "a def that takes the tracked values as arguments and returns the result"
        where = f"`def {around}`, or any smaller {where[2:]}" if around.isidentifier() else where
        return f"put this above {where}", []

    def _returns_its_result(self) -> bool:
        """Whether a rule for the callee will do. One that fills an array needs a def around it."""
        callee = self._callee
        if self._written is None or self._site.is_discarded or isinstance(callee, type):
            return False
        keywords = self._site.call.keywords if self._site.call else []
        if not all(isinstance(keyword.value, ast.Constant) for keyword in keywords):
            return False  # one may be tracked, and a rule takes those only by position
        if isinstance(callee, CFuncPtr):
            return getattr(callee.restype, "_type_", None) in ("f", "d", "g")
        # A package's Python method may find tracked values in its object.
        return self._is_direct or (type(callee) is FunctionType and "." not in name_of(callee))


def _is_helper(callee: object) -> bool:
    """Whether it only stands between the user and the routine, as `map` does."""
    if callee is UNKNOWN or is_pointer(callee) or is_wrapper(callee):
        return False
    return is_from(callee, BUILT_IN)
