"""The C that kernels call. Each program compiles only the parts that it uses."""

import functools
from importlib import resources

from gradrules.program.engines.native.templates import LIBRARY

_INCLUDES = "#include <fenv.h>\n#include <math.h>\n#include <stdint.h>\n#include <string.h>\n"
# Each file, with what a call of one of its functions has in its name.
_PARTS = {
    "totals.h": ["_of_double(", "_of_int64_t("],
    "product.h": ["gradrules_product("],
    "functions.h": [f"gradrules_{name}(" for name in LIBRARY],
}


def with_library(source: str) -> str:
    needed = [name for name, marks in _PARTS.items() if any(mark in source for mark in marks)]
    return "".join([_INCLUDES, *map(_text, ["vectors.h", *needed] if needed else []), source])


@functools.cache
def _text(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()
