"""Whose comparison a trace has met, and whether a result can depend on the answer.

Built-in rules compare values as users do, and by the same operators, so only frames can tell.
"""

import itertools
from types import CodeType, FrameType
from typing import TypeVar

from gradrules.arrays.objects import is_ordered_by_numpy, is_tested_by_numpy
from gradrules.callstack import PACKAGE, RUNTIME, frame_package, is_ours, protected, stack
from gradrules.core.operation import Operation
from gradrules.core.values import Function
from gradrules.traces.purposes import purpose

F = TypeVar("F", bound=Function)


def _ours(names: str) -> tuple[str, ...]:
    return tuple(f"{PACKAGE}.{name}" for name in names.split())


# These hand a comparison on, and make none of their own.
_HANDING_ON = (
    RUNTIME,
    *_ours("tracked core.builtin core.levels core.operation dispatch overdubbing"),
    *_ours("arrays.labelled arrays.methods arrays.mixed arrays.protocols"),
    *_ours("traces.deciders traces.dependence traces.dual traces.fingerprints traces.members"),
    *_ours("traces.merging traces.tape traces.watchful"),
    *_ours("program.regions.tracer program.regions.decisions"),
)
_DERIVING = _ours("core.linear_maps traces.sweep traces.large traces.kinks")
(_MATH,) = _ours("rules.math")
(_RETRACING,) = _ours("program.regions.retracing")
_OPERATORS = _ours("operators.products operators.sparse")
_TRIMMING = {"trimseq", "trim_zeros", "_trim_zeros"}
_FILTER_TRIMMING = "normalize"  # of scipy.signal, which drops a numerator's leading zeros
# Their special cases of parameters are tested on arrays.
_DISTRIBUTIONS = ("scipy.stats._continuous_distns", "scipy.stats._discrete_distns")
_spellings: set[CodeType] = set()


def compares_for_its_caller(function: F) -> F:
    """Mark a built-in rule whose comparisons are those that its caller asked for."""
    _spellings.add(function.__code__)
    return function


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def decider(op: Operation, is_scalar: bool) -> FrameType | None:
    """The frame that asked for a comparison, unless the answer is no concern of the user's.

    NumPy and pandas compare to check and sort out their arguments. So does SciPy with arrays, but
    it also has special cases of scalar parameters. And NumPy does order the user's object arrays,
    and drop the zeros at the end of a polynomial.
    """
    own_form = getattr(op.composite, "__code__", None)
    trims = False
    for frame in stack():
        code = frame.f_code
        trims = trims or code.co_name in _TRIMMING
        if not is_ours(frame):
            package = frame_package(frame)
            if package == "numpy":
                counts = trims or (
                    is_scalar and (is_ordered_by_numpy() or is_tested_by_numpy(frame))
                )
                return frame if counts and not _is_for_scipy(frame) else None
            if package == "scipy":
                is_special = _module(frame) in _DISTRIBUTIONS or code.co_name == _FILTER_TRIMMING
                return frame if is_scalar or is_special else None
            return None if package == "pandas" else frame
        if not (_module(frame).startswith(_HANDING_ON) or code is own_form or code in _spellings):
            if _module(frame) != _MATH or op.function.__name__ not in ("isclose", "copysign"):
                return None
    return None


def _is_for_scipy(frame: FrameType) -> bool:
    while frame.f_back is not None and frame_package(frame) in ("numpy", PACKAGE):
        frame = frame.f_back
    return frame_package(frame) == "scipy"


def is_deriving() -> bool:
    """Whether a trace's present operation is part of a built-in rule of a higher one."""
    frames = stack()
    for frame in frames:
        if frame.f_code.co_name == "process":
            break
    return any(_module(frame) in _DERIVING for frame in itertools.takewhile(is_on_behalf, frames))


def is_on_behalf(frame: FrameType) -> bool:
    """Whether a frame serves the operation below it. One that runs a region's steps is its user."""
    return is_ours(frame) and _module(frame) != _RETRACING


def steers(frame: FrameType) -> bool:
    """Whether a comparison picks the next step of a search, there or in the caller."""
    found = purpose(frame)
    caller = frame.f_back
    while caller is not None and is_ours(caller):
        caller = caller.f_back
    return found.steers or (found.is_returned and caller is not None and purpose(caller).steers)


def picks_no_result(frame: FrameType) -> bool:
    """Whether a comparison is for a report, or for a check whose error no handler can catch."""
    found = purpose(frame)
    if not found.only_checks:
        return found.only_reports
    caller: FrameType | None = frame
    while caller is not None and _module(caller) not in _OPERATORS:
        if not is_ours(caller) and protected(caller.f_code) and purpose(caller).is_in_try:
            return False
        caller = caller.f_back
    return True
