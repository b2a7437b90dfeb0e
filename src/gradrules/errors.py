"""The errors and warnings, and the words that many of them share."""

import itertools
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

from gradrules.callstack import Site, file_name, is_rewritten, place_of_error, stack, user_place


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
