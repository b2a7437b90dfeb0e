"""Noticing an error about an object array of tracked values, which users' code may catch.

NumPy raises it without calling anything of ours, so only Python's tracing can see it. That is on
just while a frame of the user's that has a handler and has made such an array is running.
"""

from __future__ import annotations

import dis
import functools
import re
import sys
import threading
from types import CodeType, FrameType
from typing import Any

from gradrules.callstack import PACKAGE, frame_package, is_standard, stack
from gradrules.core.refusals import note
from gradrules.errors import GradRulesError

_OPERATORS = f"{PACKAGE}.operators."
_LIBRARIES = {PACKAGE, "numpy", "scipy", "pandas"}
_KINDS = (TypeError, ValueError, AttributeError)
_ABOUT_OBJECTS = re.compile(
    r"dtype\('O'\)|\bTracked(Array|Scalar)\b|loop of ufunc does not support|object arrays"
    r"|not supported for the input types|dtype.{1,8}object|numpy.object_|type 'O'|is read-only"
)


def watch_handlers() -> None:
    """Watch the frames with a handler, inside the operator. A debugger keeps its own tracing."""
    if sys.gettrace() not in (None, _ignore):
        return
    catching = []
    for frame in stack():
        module, code = frame.f_globals.get("__name__"), frame.f_code
        if str(module).startswith(_OPERATORS):
            break
        if frame.f_trace is None and frame_package(frame) not in _LIBRARIES and _catches(code):
            if not is_standard(module, code.co_filename):
                catching.append(frame)
    else:
        # With no operator above them, these frames may last as long as the program.
        if threading.current_thread() is threading.main_thread():
            return
    for frame in catching:
        frame.f_trace, frame.f_trace_lines = _watch, False
        sys.settrace(_ignore)


@functools.lru_cache(maxsize=1024)
def _catches(code: CodeType) -> bool:
    names = [step.opname for step in dis.get_instructions(code)]
    has_try = names.count("PUSH_EXC_INFO") > names.count("WITH_EXCEPT_START")
    return has_try or "suppress" in code.co_names


def _ignore(frame: FrameType, event: str, arg: object) -> None:
    """New frames are not watched."""


def _watch(frame: FrameType, event: str, arg: Any) -> Any:
    if event == "exception" and not isinstance(error := arg[1], GradRulesError):
        if isinstance(error, _KINDS) and _ABOUT_OBJECTS.search(str(error)):
            note(error)
    elif event == "return":
        frame.f_trace = None
        if not any(outer.f_trace is _watch for outer in stack()) and sys.gettrace() is _ignore:
            sys.settrace(None)
        return None
    return _watch
