"""The C that templates may use, and what it costs.

A ufunc's `Traits.c` is a C expression in which `{0}` and `{1}` are its arguments, and `#` becomes
`f` in single precision.
"""

import functools
from typing import Any

import numpy as np

from gradrules.core.operation import traits_of
from gradrules.core.values import DType
from gradrules.program.ir import Var

C_TYPES = {
    np.dtype(np.float64): "double",
    np.dtype(np.float32): "float",
    np.dtype(np.int64): "int64_t",
    np.dtype(np.bool_): "unsigned char",
}
# In variables, a bool is as wide as a double, or GCC will not vectorise the loop.
VARIABLE_TYPES = C_TYPES | {np.dtype(np.bool_): "int64_t"}

# The functions of the C library, with their numbers of arguments. A vector version may round
# differently from the scalar one, so no element is ever computed twice with them.
LIBRARY = {
    **dict.fromkeys("exp log sin cos tan tanh sinh cosh expm1 log1p exp2 log2 log10".split(), 1),
    **dict.fromkeys("asin acos atan asinh acosh atanh cbrt erf erfc".split(), 1),
    **dict.fromkeys("pow atan2 hypot".split(), 2),
}
# These are only in `library/`, so exported C cannot have them.
_FUNCTIONS = LIBRARY | {"gammaln": 1, "digamma": 1}

# A template that is just one of them has a block function, which works in place on doubles.
BLOCK_FUNCTIONS = {
    f"{name}{suffix}({['{0}', '{0}, {1}'][count - 1]})": f"gradrules_{name}"
    for name, count in _FUNCTIONS.items()
    for suffix in ("", "f")
}

EXPENSIVE = 1000


class Unsupported(Exception):
    """This step stays a Python call."""


def is_native(value: Any) -> bool:
    return value.dtype in C_TYPES and 0 not in value.shape


def promoted_as(ref: Any) -> Any:
    """What NumPy goes by when it picks a loop."""
    if type(ref) in (float, int, complex):
        return type(ref)
    if type(ref) is Var and ref.weak and ref.dtype.kind != "b":
        return {"f": float, "i": int, "c": complex}[ref.dtype.kind]
    return np.dtype(bool) if type(ref) is bool else ref.dtype


def template_of(ufunc: np.ufunc, dtype: DType) -> str | None:
    """The C for a ufunc whose arguments have this dtype."""
    declared = traits_of(ufunc).c or {}
    by_kinds = {"f": declared} if isinstance(declared, str) else declared
    found = next((text for kinds, text in by_kinds.items() if dtype.kind in kinds), None)
    return found and found.replace("#", "f" if dtype == np.float32 else "")


@functools.lru_cache(maxsize=1024)
def cost(template: str) -> int:
    """Roughly in additions."""
    if any(f"{name}(" in template or f"{name}f(" in template for name in _FUNCTIONS):
        return EXPENSIVE
    return 4 if "/" in template or "sqrt" in template else int(template != "{0}")
