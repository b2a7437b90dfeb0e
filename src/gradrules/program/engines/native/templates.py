"""The C for each elementwise function. `#` becomes `f` in single precision."""

from typing import Any

import numpy as np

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
    **dict.fromkeys("asin acos atan asinh acosh atanh cbrt".split(), 1),
    **dict.fromkeys("pow atan2 hypot".split(), 2),
}
_COMPARISONS = {
    np.less: "{0} < {1}",
    np.less_equal: "{0} <= {1}",
    np.greater: "{0} > {1}",
    np.greater_equal: "{0} >= {1}",
    np.equal: "{0} == {1}",
    np.not_equal: "{0} != {1}",
}
_LOGIC = {
    np.logical_and: "({0} != 0) & ({1} != 0)",
    np.logical_or: "({0} != 0) | ({1} != 0)",
    np.logical_xor: "({0} != 0) ^ ({1} != 0)",
    np.logical_not: "{0} == 0",
}
_RING = {
    np.add: "{0} + {1}",
    np.subtract: "{0} - {1}",
    np.multiply: "{0} * {1}",
    np.negative: "-{0}",
    np.square: "{0} * {0}",
    np.positive: "{0}",
    np.conjugate: "{0}",
    np.maximum: "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    np.minimum: "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
    np.sign: "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}",
}
_FLOATING: dict[Any, str] = {
    np.divide: "{0} / {1}",
    np.reciprocal: "1 / {0}",
    np.sqrt: "sqrt#({0})",
    np.absolute: "fabs#({0})",
    np.fabs: "fabs#({0})",
    np.copysign: "copysign#({0}, {1})",
    np.floor: "floor#({0})",
    np.ceil: "ceil#({0})",
    np.trunc: "trunc#({0})",
    np.rint: "rint#({0})",
    np.isnan: "{0} != {0}",
    np.isinf: "fabs#({0}) == INFINITY",
    np.isfinite: "fabs#({0}) < INFINITY",
    np.logaddexp: "({0} > {1} ? {0} : {1}) + log1p#(exp#({0} == {1} ? 0 : -fabs#({0} - {1})))",
    np.power: "pow#({0}, {1})",
}
for _name, _count in LIBRARY.items():
    _ufunc = getattr(np, _name)  # NumPy 2 has C's names too
    _FLOATING[_ufunc] = f"{_name}#({', '.join(f'{{{i}}}' for i in range(_count))})"

# By the kind of the arguments' dtype.
TEMPLATES: dict[str, dict[Any, str]] = {
    "f": _COMPARISONS | _LOGIC | _RING | _FLOATING,
    "i": _COMPARISONS | _LOGIC | _RING | {np.absolute: "{0} < 0 ? -{0} : {0}"},
    "b": _COMPARISONS
    | _LOGIC
    | {
        np.bitwise_and: "{0} & {1}",
        np.bitwise_or: "{0} | {1}",
        np.bitwise_xor: "{0} ^ {1}",
        np.invert: "!{0}",
    },
}

EXPENSIVE = 1000


def cost(template: str) -> int:
    """Roughly in additions."""
    if any(f"{name}(" in template or f"{name}f(" in template for name in LIBRARY):
        return EXPENSIVE
    return 4 if "/" in template or "sqrt" in template else int(template != "{0}")


def prelude() -> str:
    """Declares glibc's vector functions, which it otherwise offers only under -ffast-math."""
    since_2_22 = ("exp", "log", "sin", "cos", "pow")

    def declare(names: Any) -> str:
        return "".join(
            f"VECTOR {kind} {name}{suffix}({', '.join([kind] * LIBRARY[name])});\n"
            for name in names
            for kind, suffix in (("double", ""), ("float", "f"))
        )

    return (
        "#include <math.h>\n#include <stdint.h>\n#include <string.h>\n"
        "#if defined(VECTOR_MATH) && defined(__GLIBC__) && defined(__x86_64__)\n"
        '#define VECTOR __attribute__((const, simd("notinbranch")))\n'
        f"{declare(since_2_22)}#if __GLIBC_PREREQ(2, 35)\n"
        f"{declare(name for name in LIBRARY if name not in since_2_22)}#endif\n#endif\n"
    )
