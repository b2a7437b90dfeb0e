"""What exported C must respect, since others compile it: reserved names, and strict warnings."""

from __future__ import annotations

import contextlib
import ctypes
import math
import re
import sys

from gradrules.errors import ArgumentError
from gradrules.program.engines.native.templates import LIBRARY

# C++'s keywords too, since the header serves both languages.
_KEYWORDS = """
    auto break case char const continue default do double else enum extern float for goto if inline
    int long register restrict return short signed sizeof static struct switch typedef union
    unsigned void volatile while alignas alignof asm bool constexpr false nullptr static_assert
    thread_local true typeof typeof_unqual and and_eq bitand bitor catch class compl concept
    const_cast consteval constinit decltype delete dynamic_cast explicit export friend mutable
    namespace new noexcept not not_eq operator or or_eq private protected public reinterpret_cast
    requires static_cast template this throw try typeid typename using virtual xor xor_eq std
""".split()
# A header of one of these names would hide the standard one.
_HEADERS = "math string strings stdint stddef stdio stdlib limits features assert complex".split()
_OTHERS = """
    main linux unix NULL NAN INFINITY errno math_errhandling offsetof alloca abs labs llabs div exit
    abort free malloc calloc realloc printf puts index rand time memcpy memmove memset memcmp strlen
""".split()
_MATH = """
    sqrt fabs copysign floor ceil trunc rint lrint llrint round lround llround nearbyint
    gamma lgamma tgamma fmod remainder remquo modf frexp ldexp ilogb logb scalb scalbn scalbln nan
    nextafter nexttoward fdim fmax fmin fma j0 j1 jn y0 y1 yn exp10 sincos drem finite significand
    isnan isinf isfinite isnormal signbit fpclassify isgreater isgreaterequal isless islessequal
    islessgreater isunordered cabs carg cimag creal conj cproj cexp clog cpow csqrt csin ccos ctan
""".split()
MATHEMATICS = [name + suffix for name in (*LIBRARY, *_MATH) for suffix in ("", "f", "l")]
_RESERVED = {*_KEYWORDS, *_HEADERS, *_OTHERS, *MATHEMATICS}
_RESERVED_FORMS = re.compile(
    r"(u?int\w*|size|ptrdiff|wchar|float|double|locale)_t|(FP|M|MATH|HUGE)_[A-Z0-9_]+"
    r"|(U?INT|SIZE|PTRDIFF|WCHAR|WINT|SIG_ATOMIC)\w*_(MIN|MAX|C)"
)
_DECLARATION = re.compile(
    r"(?:const )?(double|float|int64_t|unsigned char) (\*?)(?:restrict )?(\w+)(?:\[\d+\])? ="
)
_SELF_COMPARISON = re.compile(r"\b(t\d+) ([<>]=?|[!=]=) \1\b")


def is_identifier(name: object) -> bool:
    return type(name) is str and name.isascii() and name.isidentifier()


def is_reserved(name: str) -> bool:
    return name in _RESERVED or bool(_RESERVED_FORMS.fullmatch(name))


def check_name(name: str) -> None:
    if not is_identifier(name):
        raise ArgumentError(
            f"name={name!r} is not a C identifier. Use ASCII letters, digits and underscores, "
            "with a letter first."
        )
    if name[0] == "_" or is_reserved(name) or _in_c_library(name):
        raise ArgumentError(
            f"name={name!r} is reserved by C or by its library. Choose another identifier, such "
            f"as 'my_{name.lstrip('_')}'."
        )


def c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def _in_c_library(name: str) -> bool:
    """Defining such a function would replace the library's in the whole program."""
    with contextlib.suppress(OSError, AttributeError):
        return c_library()[name] is not None
    return False


def literal(value: float | int) -> str:
    """Exactly this number."""
    if not isinstance(value, float):
        return "INT64_MIN" if value == -(2**63) else str(int(value))
    if math.isfinite(value):
        return re.sub(r"\.?0*p", "p", value.hex(), count=1)
    return ("-" if math.copysign(1, value) < 0 else "") + (
        "NAN" if math.isnan(value) else "INFINITY"
    )


def portable(body: str) -> str:
    """A kernel's body, indented, and without the pragmas and idioms that draw warnings."""
    lines: list[str] = []
    unused: list[dict[str, int]] = [{}]  # for each open block, its variables and their lines
    integers: set[str] = set()

    def compared(match: re.Match[str]) -> str:
        return str(int(match[2] in ("==", "<=", ">="))) if match[1] in integers else match[0]

    def close() -> None:
        for variable, at in unused.pop().items():
            lines[at] += f" (void){variable};"

    for line in map(str.strip, body.splitlines()):
        if line.startswith("#pragma"):
            continue
        line = _SELF_COMPARISON.sub(compared, line)
        if line.startswith("}"):
            close()
        for word in re.findall(r"\w+", line):
            for block in unused:
                block.pop(word, None)
        lines.append("    " * len(unused) + line)
        if declared := _DECLARATION.match(line):
            kind, _, variable = declared.groups()
            unused[-1][variable] = len(lines) - 1
            (integers.add if kind == "int64_t" else integers.discard)(variable)
        if line.endswith("{"):
            unused.append({})
    close()
    return "\n".join(lines)
