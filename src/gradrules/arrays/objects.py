"""Where NumPy computes something else on an object array of tracked scalars than on floats.

Its loops over objects call only Python's operators, so what called one must be read from frames.
The checks here are for a trace that has made object arrays.
"""

import dis
from types import FrameType
from weakref import WeakKeyDictionary

import numpy as np

from gradrules.callstack import Site, frame_package, outside_frame, user_site
from gradrules.core.containers import flatten
from gradrules.core.levels import Box, Trace, concrete, is_tracked
from gradrules.core.mentions import mentions, nested_code
from gradrules.core.operands import unbox_objects
from gradrules.core.ownership import has_users_code
from gradrules.core.reachable import Reachable
from gradrules.core.telling import for_check, suspects, tell
from gradrules.core.values import Function

_ORDERING = "maximum minimum fmax fmin sort argsort partition argpartition argmax argmin".split()
_ORDERING_WRAPPERS = """
    _wrapreduction _wrapfunc _wrapit _amax _amin _clip _ptp sort partition
""".split()
_TESTS = ("_wrapreduction_any_all", "_any", "_all", "any", "all")
FIX = (
    "Join tracked values with np.stack, or np.asarray(x, like=x), or wrap the function in "
    "gr.overdub."
)
_told: WeakKeyDictionary[Trace, set[Site]] = WeakKeyDictionary()


def is_ordered_by_numpy() -> bool:
    """Whether a comparison of scalars comes from `np.max`, `np.sort` or the like on objects."""
    frame = outside_frame()
    if frame_package(frame) == "numpy":
        return frame.f_code.co_name in _ORDERING_WRAPPERS
    return _calls(*_ORDERING)


def is_tested_by_numpy(frame: FrameType) -> bool:
    """Whether a zero that a frame of NumPy's tests decides the user's `np.any` or `np.all`."""
    wrapper = None
    while frame_package(frame) == "numpy" and frame.f_back is not None:
        if frame.f_code.co_name not in _TESTS:
            return False
        wrapper, frame = frame, frame.f_back
    if wrapper is None or frame_package(frame) in ("scipy", "pandas"):
        return False
    if wrapper.f_code.co_name.endswith("all") or wrapper.f_locals.get("axis") is not None:
        return True
    given = wrapper.f_locals.get("a")
    leaves = flatten(given.tolist() if type(given) is np.ndarray else given)[0]
    return not any(suspects(np.any(for_check(leaf) != 0)) for leaf in leaves)


def _calls(*names: str) -> bool:
    """Whether the caller is inside a call, in code that mentions one of these attributes."""
    frame = outside_frame()
    is_call = "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return is_call and any(f".{name}" in mentions(frame.f_code).loaded for name in names)


def check_ordering(a: Box, b: object) -> None:
    if _is_scalar(a) and _is_scalar(b) and is_ordered_by_numpy():
        if suspects(np.isnan(for_check(a)) | np.isnan(for_check(b))):
            _tell_once(a, "NumPy orders an object array of tracked values, and misplaces its NaN")


def check_truth(value: Box) -> None:
    if _is_scalar(value) and _calls("logical_and", "logical_or"):
        cause = "a logical function of an object array of tracked values gives those, not bools"
        _tell_once(value, cause)


def _tell_once(value: Box, cause: str) -> None:
    told = _told.setdefault(value._trace, set())
    if (site := user_site()) not in told:
        told.add(site)
        tell(cause, FIX, site)


def _is_scalar(value: object) -> bool:
    return isinstance(concrete(value), (float, int, np.floating, np.integer))


def check_result(result: object, function: Function) -> None:
    """`nan_to_num` returns an object array as it is, and calls nothing of ours."""
    leaves = [for_check(x) for x in map(unbox_objects, flatten(result)[0]) if is_tracked(x)]
    if all(suspects(np.all(np.isfinite(leaf))) for leaf in leaves):
        return
    for f in filter(has_users_code, Reachable(function).functions):
        for code in nested_code(f.__code__):
            for step in dis.get_instructions(code):
                if step.argval == "nan_to_num" and step.positions and step.positions.lineno:
                    cause = "np.nan_to_num leaves an object array of tracked values as it is"
                    tell(cause, FIX, Site(code.co_filename, step.positions.lineno, f.__globals__))
