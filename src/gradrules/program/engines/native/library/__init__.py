"""The C that kernels call. Each program compiles only the parts that it uses."""

import functools
import re
from importlib import resources

_INCLUDES = "#include <fenv.h>\n#include <math.h>\n#include <stdint.h>\n#include <string.h>\n"
_INCLUDE = re.compile(r'^#include "(\w+\.h)"\n', re.MULTILINE)


def _calls(names: str) -> list[str]:
    return [f"gradrules_{name}(" for name in names.split()]


# Each file, with what a call of one of its functions has in its name.
_PARTS = {
    "totals.h": ["_of_double(", "_of_int64_t("],
    "product.h": ["gradrules_product("],
    "fourier.h": ["gradrules_fourier("],
    "exponential.h": _calls("exp exp2 expm1 tanh sinh cosh"),
    "logarithm.h": _calls("log log2 log10 log1p asinh acosh atanh"),
    "power.h": _calls("pow cbrt hypot"),
    "circular.h": _calls("sin cos tan asin acos atan atan2"),
    "erf.h": _calls("erf erfc"),
    "gamma.h": ["gammaln(", "digamma("],
}


def with_library(source: str) -> str:
    needed = [name for name, marks in _PARTS.items() if any(mark in source for mark in marks)]
    return _joined(("vectors.h", *needed) if needed else ()) + source


@functools.cache
def _joined(names: tuple[str, ...]) -> str:
    """Each file once, after those that it includes."""
    texts: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in texts:
            for included in _INCLUDE.findall(_text(name)):
                add(included)
            texts[name] = _INCLUDE.sub("", _text(name))

    for name in names:
        add(name)
    return "".join([_INCLUDES, *texts.values()])


@functools.cache
def _text(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()
