"""Recognising the error of compiled code that was given a tracked value.

Such code raises what it likes, mostly without a word on the cause. So an error that ends a trace is
looked at: which call made it, whether that is of compiled code, and whether it had a tracked value.
"""

from __future__ import annotations

import ast
import ctypes
import re
from collections.abc import Iterator
from types import FrameType, TracebackType

from gradrules.callstack import PACKAGE, frame_package, is_ours, package_of, user_place
from gradrules.core.call_sites import UNKNOWN, CallSite
from gradrules.core.callees import BUILT_IN, converts, is_extension, is_glue, is_routine
from gradrules.core.levels import Trace, UnacceptedError, holds_tracked
from gradrules.core.operation import find_operation
from gradrules.core.starter import Frames, Starter, given_function, makes_argument
from gradrules.dispatch import installed
from gradrules.dispatch.methods import unbound
from gradrules.errors import EscapeError, GradRulesError, NoRuleError, name_of

_OF_A_BOX = re.compile(r"\bTracked(Array|Scalar|\()|\btracked value\b|x\.ctypes|\bunbox\b")
_OF_C = re.compile(r"x\.ctypes|\bunbox\b|bad argument type for built-in")
_ABOUT_FORM = {"shape", "size", "ndim", "dtype", "len", "int", "stop_gradient"}


class CompiledCallError(EscapeError, UnacceptedError):
    """In place of compiled code's own error. It is each kind that such a call may be caught as."""


def explained(error: Exception, was_converted: bool) -> GradRulesError | None:
    """The error to raise for one that ends a trace, if it is compiled code's.

    `was_converted` says that the failing instruction asked a tracked value for its number.
    """
    if isinstance(error, GradRulesError):
        if not isinstance(error, EscapeError) or isinstance(error, NoRuleError):
            return None  # it has named its cause already
    frames = list(_frames(error.__traceback__))[::-1]
    try:
        message = _message(error, was_converted, frames)
    except Exception:  # the user's objects may do anything, and their error must not be lost
        return None
    if message is None:
        return None
    place = user_place((f, f.f_lineno) for f, _ in frames if not (is_extension(f) or is_glue(f)))
    if isinstance(error, GradRulesError):  # it keeps its class
        error.args = (message,)
        return error.at(place)
    cause = str(error).strip().partition("\n")[0]
    return CompiledCallError(f"{message}\nIt raised {type(error).__name__}: {cause}").at(place)


def _message(error: Exception, was_converted: bool, frames: Frames) -> str | None:
    if any(str(f.f_globals.get("__name__")).startswith(f"{PACKAGE}.custom") for f, _ in frames):
        return None  # inside a rule or a primitive, whose closure is at fault
    index = next((i for i, (frame, _) in enumerate(frames) if _is_caller(frame)), None)
    if index is None or frame_package(frames[index][0]) in {*BUILT_IN, "scipy"}:
        return None  # for these, the advice to use `overdub` is the better one
    site = CallSite(*frames[index])
    callee = given_function(site.frame) if is_ours(site.frame) else site.callee
    is_bindings = isinstance(error, ctypes.ArgumentError) or package_of(type(error)) == "numba"
    is_of_a_box = isinstance(error, EscapeError) or _OF_A_BOX.search(str(error)) is not None
    if not was_converted and not is_of_a_box:
        if not (is_bindings or isinstance(error, TypeError)) or not _passes_tracked(site):
            return None
    is_named = converts(callee) or (is_routine(callee) and not _has_built_in_rule(callee))
    is_shown = (  # by the error, where the callee is `map` or cannot be looked up
        is_bindings
        or any(is_glue(frame) or is_extension(frame) for frame, _ in frames[:index])
        or _OF_C.search(str(error)) is not None
        or (site.call is not None and makes_argument(site, site.call))
    )
    if not is_named and (not is_shown or is_routine(callee)):
        return None
    starter = Starter(frames)
    if is_ours(site.frame):
        name = name_of(callee)
    elif site.call is not None and (is_named or callee is UNKNOWN):
        name = ast.unparse(site.call.func)
    else:
        name = "the routine that is called here"
    if is_named and _has_rule(callee):
        name = starter.routine or name
        return (
            f"{name} is compiled, and this call with a tracked value goes past its rule. Call "
            f"gr.primitive({name}) instead, or wrap your function in gr.overdub."
        )
    return starter.message(name)


def _frames(traceback: TracebackType | None) -> Iterator[tuple[FrameType, int]]:
    while traceback is not None:
        yield traceback.tb_frame, traceback.tb_lasti
        traceback = traceback.tb_next


def _is_caller(frame: FrameType) -> bool:
    """Whether it is of Python code that may have called compiled code on its own account."""
    if is_ours(frame):
        return given_function(frame) is not UNKNOWN
    return not is_extension(frame) and not is_glue(frame)


def _has_built_in_rule(callee: object) -> bool:
    return (op := find_operation(callee)) is not None and op.composite is not None


def _has_rule(callee: object) -> bool:
    for function in (callee, *(unbound(callee) or ())[:1]):
        op = find_operation(function)
        if getattr(op and op.rules, "rules", None) or installed.undeclared(function) is not None:
            return True
    return False


def _passes_tracked(site: CallSite) -> bool:
    """Whether the call's arguments mention a tracked value, or with no source the frame has one."""

    def mentions(node: ast.AST) -> bool:
        head = node.func if isinstance(node, ast.Call) else node
        if not isinstance(node, ast.Name) and isinstance(head, ast.Name | ast.Attribute):
            if ast.unparse(head).rpartition(".")[2] in _ABOUT_FORM:
                return False
        if isinstance(node, ast.Name | ast.Attribute) and holds_tracked(site.value(node)):
            return True
        return any(map(mentions, ast.iter_child_nodes(node)))

    if not site.has_source or site.call is None or is_ours(site.frame):
        return any(map(holds_tracked, site.frame.f_locals.values()))
    return any(map(mentions, (*site.call.args, *site.call.keywords)))


Trace.explainer = explained
