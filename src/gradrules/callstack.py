"""Finding the user's line, on the stack or in a traceback."""

import dis
import functools
import itertools
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple

PACKAGE = __name__.partition(".")[0]
RUNTIME = f"{PACKAGE}._runtime"  # the module of the helpers that rewritten code calls
_STANDARD = os.path.dirname(os.__file__)
_RAISE = dis.opmap["RAISE_VARARGS"]
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_NOT_THE_USERS = {PACKAGE, "numpy", "scipy", "pandas", "wrapt", "copy", "contextlib"}


def package_of(value: object) -> str:
    """The top package that a function or a class says it is from."""
    return str(getattr(value, "__module__", None)).partition(".")[0]


def frame_package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_ours(frame: FrameType) -> bool:
    return frame_package(frame) == PACKAGE


def stack() -> Iterator[FrameType]:
    """The caller's frame, and those around it.

    Frames are for finding the user's line. Any other use says why nothing else will do. A list of
    them must not stay in a variable: it holds its own frame, and so keeps every caller's arrays.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def outside_frame() -> FrameType:
    """The innermost frame that is not gradrules' own, or the outermost if all are."""
    for frame in stack():
        if not is_ours(frame):
            break
    return frame


def is_standard(module: object, path: str) -> bool:
    package = str(module).partition(".")[0]
    return package in sys.stdlib_module_names and path.startswith((_STANDARD, "<frozen"))


@functools.lru_cache(maxsize=1024)
def _is_users_file(module: object, path: str) -> bool:
    """Whether a file is neither of the standard library nor of an installed package."""
    package = str(module).partition(".")[0]
    return not (package in _NOT_THE_USERS or is_standard(module, path) or _INSTALLED.search(path))


def file_name(path: str) -> str:
    """What the user calls a file. A notebook's cell is `In[3]`: its path is only a hash."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    name_cell = getattr(getattr(shell, "compile", None), "format_code_name", None)
    cell = name_cell(path) if name_cell else None
    return str(cell[1]) if cell else os.path.basename(path)


def is_users_frame(frame: FrameType) -> bool:
    return _is_users_file(frame.f_globals.get("__name__"), frame.f_code.co_filename)


class Site(NamedTuple):
    """A line of code. As text it is `model.py:41`."""

    path: str
    line: int
    scope: dict[str, Any]  # the globals, where `warnings` notes what it has shown

    def __str__(self) -> str:
        return f"{file_name(self.path)}:{self.line}" if self.path else "an unknown line"

    def __hash__(self) -> int:
        return hash(self[:2])

    # Copies of a function have globals of their own, whose arrays cannot be compared.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Site) and self[:2] == other[:2]

    def __ne__(self, other: object) -> bool:
        return not self == other


def user_site() -> Site:
    """The innermost line on the stack that the user wrote."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        scope, path = frame.f_globals, frame.f_code.co_filename
        if _is_users_file(scope.get("__name__"), path):
            return tuple.__new__(Site, (path, frame.f_lineno, scope))  # twice as quick as Site()
        frame = frame.f_back
    for frame in stack():  # the whole program is installed
        if frame_package(frame) not in _NOT_THE_USERS:
            return Site(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)
    return Site("", 0, {})


# A line that is not worked out yet: its code, the offset of an instruction, and the globals.
Place = tuple[CodeType, int, dict[str, Any]]
_users_paths: set[str] = set()


def place_of_operation() -> Place | Site:
    """`user_site` for a tape, which seldom needs it. The user's frame is mostly the third."""
    frame = sys._getframe(3)
    if frame.f_code.co_filename in _users_paths:
        return frame.f_code, frame.f_lasti, frame.f_globals
    site = user_site()
    _users_paths.add(site.path)
    return site


def site_of(place: Place | Site) -> Site:
    if isinstance(place, Site):
        return place
    code, offset, scope = place
    line = next(line for start, end, line in code.co_lines() if start <= offset < end)
    return Site(code.co_filename, line or code.co_firstlineno, scope)


def user_line() -> str:
    return str(user_site())


def user_place(frames: Iterable[tuple[FrameType, int]] = ()) -> str:
    """An error's last line: the user's, after that of each package between it and the fault.

    `frames`, with their lines and the innermost first, come before those of the stack.
    """
    packages: dict[str, str] = {}
    for frame, line in itertools.chain(frames, ((frame, frame.f_lineno) for frame in stack())):
        path, package = frame.f_code.co_filename, frame_package(frame)
        if _is_users_file(frame.f_globals.get("__name__"), path):
            return f"\n  {''.join(packages.values())}at {file_name(path)}:{line}"
        if package not in (PACKAGE, "wrapt", "contextlib"):
            packages.setdefault(package, f"in {package} ({os.path.basename(path)}:{line}), ")
    return f"\n  at {user_line()}"


def place_of_error(error: BaseException) -> str:
    """`user_place`, for where an error was raised."""
    return user_place(list(traceback.walk_tb(error.__traceback__))[::-1])


def raised_at(error: BaseException) -> TracebackType | None:
    """The innermost entry of an error's traceback."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    return last


@functools.lru_cache(maxsize=1024)
def protected(code: CodeType) -> frozenset[int]:
    """The offsets of the instructions that a `try` or a `with` covers."""
    bytecode: Any = dis.Bytecode(code)
    if not any(instruction.opname == "PUSH_EXC_INFO" for instruction in bytecode):
        return frozenset()
    return frozenset(at for e in bytecode.exception_entries for at in range(e.start, e.end))


def is_rewritten(frame: FrameType) -> bool:
    """Whether `overdub` made a frame's code. No other code has a module as a constant."""
    runtime = sys.modules.get(RUNTIME, False)
    return any(constant is runtime for constant in frame.f_code.co_consts)


def is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` statement made an error, and not a call that failed."""
    last = raised_at(error)
    return last is not None and last.tb_frame.f_code.co_code[last.tb_lasti] == _RAISE
