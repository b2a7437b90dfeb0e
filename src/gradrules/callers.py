"""The few callers that must get another answer than the rest, recognised by their frame.

NumPy, pandas and Python offer no protocol at these points. A caller that is no longer recognised
meets the general answer, and the tests show it.
"""

import dis
from types import FrameType

from gradrules.errors import EscapeError, GradRulesError

_PERCENT = next(
    bytes((i.opcode, i.arg or 0))
    for i in dis.get_instructions(lambda a, b: a % b)
    if i.opname == "BINARY_OP"
)
RETYPING_MODULES = {
    "numpy._core._methods",
    "numpy.lib._function_base_impl",
    "numpy.lib._nanfunctions_impl",
}


def is_formatting(caller: FrameType) -> bool:
    """Whether the caller is in the middle of `text % values`."""
    return caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2] == _PERCENT


def is_pandas(caller: FrameType | None) -> bool:
    return caller is not None and str(caller.f_globals.get("__name__")).startswith("pandas.")


def check_statistic(caller: FrameType) -> None:
    """Refuse pandas' `float(x)` of a tracked value. It would replace a TypeError by its own."""
    if caller.f_globals.get("__name__") == "pandas.core.nanops":
        raise GradRulesError(
            "pandas cannot take this statistic of a column of tracked values, such as `df @ x` "
            "makes. Write df.to_numpy() @ x."
        )


def check_conversion(caller: FrameType) -> None:
    """Refuse a caller of `np.asarray` that would read the wrong memory."""
    if caller.f_code.co_name == "as_strided" and caller.f_globals["__name__"].startswith("numpy."):
        raise EscapeError(
            "as_strided reads memory that cannot be followed. Use sliding_window_view or indexing."
        )
