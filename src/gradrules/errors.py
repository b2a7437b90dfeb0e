"""The errors, and how they find the user's line."""

import dis
import functools
import itertools
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any, ClassVar, NamedTuple, Self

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


def overdub_advice(error: BaseException | None = None) -> str:
    """The first fix to offer for an escape: `overdub`, unless the code is inside it already.

    Only the stack shows that in every thread.
    """
    passed = (frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None))
    frames = itertools.chain(stack(), passed)
    if any(is_rewritten(f) or f.f_code.co_qualname == "Overdubbed.__call__" for f in frames):
        return (
            "The code that does this cannot be followed: give the function around it a rule, with "
            "gr.finite_difference_rule or @gr.grad."
        )
    return "Wrap your function in gr.overdub."


def is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` statement made an error, and not a call that failed."""
    last = raised_at(error)
    return last is not None and last.tb_frame.f_code.co_code[last.tb_lasti] == _RAISE


def name_of(function: Any) -> str:
    """A function's name as its user would write it."""
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    if not isinstance(name, str):
        return type(function).__name__
    if type(owner := getattr(function, "__self__", None)).__name__ == "ufunc":
        return f"{name_of(owner)}.{function.__name__}"
    module = str(getattr(function, "__module__", ""))
    if type(function).__name__ == "ufunc" and getattr(sys.modules["numpy"], name, None) is function:
        module = "numpy"  # before NumPy 2.2 it does not say so
    if module in ("numpy", "numpy.linalg", "numpy.fft"):
        return f"np{module.removeprefix('numpy')}.{name}"
    return name.rpartition("<locals>.")[2]


def describe(function: Any) -> str:
    """A function's name and the line that defines it, as `blend (model.py:41)`."""
    code = getattr(function, "__code__", None)
    if code is None:
        return name_of(function)
    return f"{name_of(function)} ({file_name(code.co_filename)}:{code.co_firstlineno})"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


class GradRulesError(Exception):
    """The base of every error that gradrules raises. The message ends with the user's line."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self._place = user_place()

    def __str__(self) -> str:
        return f"{self.args[0]}{self._place}"

    def at(self, place: str) -> Self:
        """This error, as if it had been raised where `user_place` gave this."""
        self._place = place
        return self

    def where_raised(self, error: BaseException) -> Self:
        """This error, in the place of another."""
        return self.at(place_of_error(error))


class Refusal(GradRulesError):
    """An error that the plain call never meets, so that a handler for it changes the result."""

    # Extension point for `core.refusals`, which hears of each one when it is made.
    listener: ClassVar[Callable[[GradRulesError], None] | None] = None

    def __init__(self, message: str) -> None:
        super().__init__(message)
        if Refusal.listener is not None:
            Refusal.listener(self)


class SignatureError(GradRulesError, TypeError):
    """A declaration that cannot work."""


class NoRuleError(Refusal, NotImplementedError, TypeError):
    """A call that no rule differentiates, at least to the order asked for."""


class AmbiguousRuleError(GradRulesError, TypeError):
    """A call that two rules fit equally well."""


class TangentError(GradRulesError, ValueError, TypeError):
    """A rule's result, a tangent or a cotangent of the wrong form."""


class EscapeError(Refusal, TypeError):
    """A use of a tracked value that would drop its derivative."""


class ArgumentError(GradRulesError, TypeError, ValueError):
    """An argument or a result that an operator or a prepared function cannot take."""


class CompileError(GradRulesError, RuntimeError):
    """No C compiler could build a prepared function."""


class MissingExtraError(GradRulesError, ImportError):
    """A feature whose optional dependency is not installed."""


class DerivativeWarning(RuntimeWarning):
    """The result is the derivative of the path that ran, and may not be the function's."""


class StaleWarning(RuntimeWarning):
    """Something that a prepared function read has changed since it was traced."""


class Notice(NamedTuple):
    """A warning, which a replay can give again."""

    message: str
    site: Site
    category: type[Warning] = DerivativeWarning

    def issue(self) -> None:
        """At the user's line, so that the default filter shows it once for each."""
        path, line, scope = self.site
        module, shown = str(scope.get("__name__")), scope.setdefault("__warningregistry__", {})
        warnings.warn_explicit(self.message, self.category, path, line, module, shown)
