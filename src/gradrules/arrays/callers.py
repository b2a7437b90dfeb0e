"""The few callers that must get another answer than the rest, recognised by their frame.

NumPy, pandas and Python offer no protocol at these points; each function says what is at stake. A
caller that is no longer recognised meets the general answer, and the tests show it. `depth` counts
our own frames between the function here and the caller in question.
"""

import dis
import functools
import sys
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

from gradrules.callstack import frame_package
from gradrules.core.levels import is_object_array
from gradrules.errors import EscapeError, GradRulesError, overdub_advice

_PERCENT = next(
    bytes((i.opcode, i.arg or 0))
    for i in dis.get_instructions(lambda a, b: a % b)
    if i.opname == "BINARY_OP"
)
_RETYPING = {
    "numpy._core._methods",
    "numpy.lib._function_base_impl",
    "numpy.lib._nanfunctions_impl",
}


def _caller(depth: int = 1) -> FrameType:
    return sys._getframe(depth + 2)


def is_formatting() -> bool:
    """`"%.3f" % x` calls `float(x)`, but only makes text, and so must not be refused."""
    caller = _caller()
    return caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2] == _PERCENT


def is_pandas(depth: int) -> bool:
    """pandas takes objects by position and looks for NaN by type, so it would misread ours."""
    try:
        return frame_package(_caller(depth)) == "pandas"
    except ValueError:  # the stack is not that deep
        return False


def is_retyping() -> bool:
    """The mean of an object array ends in `result.dtype.type(result)`, which must not be float."""
    return _caller().f_globals.get("__name__") in _RETYPING


def array_namespace() -> ModuleType:
    """With SCIPY_ARRAY_API set, SciPy takes only what claims SciPy's own copy of NumPy's names."""
    package, found, _ = str(_caller().f_globals.get("__name__")).partition(".common.")
    return sys.modules.get(f"{package}.numpy", np) if found else np


def check_complex(scalar: object, depth: int) -> None:
    """Refuse arithmetic with a complex number if it may be filling an object array.

    NumPy's loop over objects calls an operator just as the user's own line does, so only an operand
    that the line names is known to be safe.
    """
    caller = _caller(depth)
    for name in _named_operands(caller.f_code, caller.f_lasti):
        if caller.f_locals.get(name) is scalar:
            return
    raise EscapeError(
        "this may put complex tracked values into an object array, whose .real, .imag and norm "
        f"NumPy takes wrongly. {overdub_advice()} Or make arrays of tracked values "
        "with np.stack or np.asarray(x, like=x), and not with plain np.array or np.asarray."
    )


def compares_an_array(frame: FrameType) -> bool:
    """Whether a comparison of scalars is one element of a mask, in NumPy's loop over objects."""
    names = _named_operands(frame.f_code, frame.f_lasti)
    return any(is_object_array(frame.f_locals.get(name)) for name in names)


@functools.lru_cache(maxsize=256)
def _named_operands(code: CodeType, offset: int) -> list[str]:
    *before, operator = [i for i in dis.get_instructions(code) if i.offset <= offset]
    loaded: list[Any] = []
    while operator.opname in ("BINARY_OP", "COMPARE_OP") and len(loaded) < 2:
        load = before.pop()
        if load.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            loaded.append(None)
        elif load.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            loaded += load.argval[::-1] if type(load.argval) is tuple else [load.argval]
        else:
            break
    return [name for name in loaded[:2] if name is not None]


def check_statistic() -> None:
    """Refuse pandas' `float(x)` of a tracked value. It would replace a TypeError by its own."""
    if _caller().f_globals.get("__name__") == "pandas.core.nanops":
        raise GradRulesError(
            "pandas cannot take this statistic of a column of tracked values, such as `df @ x` "
            "makes. Write df.to_numpy() @ x."
        )


def check_conversion() -> None:
    """Refuse a caller of `np.asarray` that would read the wrong memory."""
    caller = _caller()
    if caller.f_code.co_name == "as_strided" and frame_package(caller) == "numpy":
        raise EscapeError(
            "as_strided reads memory that cannot be followed. Use sliding_window_view or indexing."
        )
