"""Which code of Python, NumPy and SciPy is followed, and which is a solver."""

import functools
import sys
from types import FunctionType
from typing import Any

from gradrules.callstack import PACKAGE, frame_package, is_rewritten, stack
from gradrules.errors import name_of

# The modules of the standard library that compute with what they are given.
STANDARD = {"colorsys", "copy", "random", "statistics"}
CACHE = type(functools.cache(len))
LOOK_AT_THEIR_CALLER = set("_warnings warnings inspect logging pdb traceback typing".split())
# The derivative of their iterations is not that of their solution.
_SOLVERS = (
    *("scipy.optimize", "scipy.integrate", "scipy.odr", "scipy.differentiate", "scipy.cluster.vq"),
    *("scipy.sparse.linalg._isolve", "scipy.sparse.linalg._eigen"),
    "scipy._lib._elementwise_iterative_method",
)
_INTERPOLANTS = ("OdeSolution", "DenseOutput")  # of a solve that has ended
_OPERATORS = "scipy.sparse.linalg._interface"
_FORMULAS = (
    "scipy.integrate._quadrature.",
    "scipy.integrate._quadpack_py.",
    "scipy.optimize._constraints.",
    "scipy.optimize._numdiff.",
    *(f"scipy.optimize._optimize.{name}" for name in ("rosen", "approx_fprime", "check_grad")),
)


def module_of(value: Any) -> str:
    """By a function's globals, since `functools.wraps` changes what it says of itself."""
    if type(value) is FunctionType:
        return str(value.__globals__.get("__name__"))
    return str(getattr(value, "__module__", None))


def is_solver(value: Any) -> bool:
    name = f"{getattr(value, '__module__', None)}.{getattr(value, '__name__', '')}"
    owner = str(getattr(value, "__qualname__", "")).partition(".")[0]
    return name.startswith(_SOLVERS) and not (
        name.startswith(_FORMULAS) or owner.endswith(_INTERPOLANTS)
    )


def is_followed_library(value: object) -> bool:
    """Whether a function or a class is followed when it is given tracked values."""
    module = module_of(value)
    if module in ("numpy._core.records", "numpy.rec", "numpy.lib.recfunctions"):
        return False  # a field can hold tracked values only as objects, which these then make
    if isinstance(value, type) and module.startswith("scipy.sparse") and module != _OPERATORS:
        return False  # its tracked form is a class of our own
    return module.partition(".")[0] in ("numpy", "scipy", *STANDARD) and not is_solver(value)


def public_name(function: object) -> str:
    """What the user called, which for a part of SciPy is the outermost such call on the stack."""
    module, name = str(getattr(function, "__module__", None) or ""), name_of(function)
    for frame in stack():
        if (package := frame_package(frame)) in ("numpy", "scipy"):
            is_decorator = (
                "<locals>" in frame.f_code.co_qualname or "._lib." in frame.f_globals["__name__"]
            )
            if is_rewritten(frame) and not is_decorator:
                module, name = frame.f_globals["__name__"], frame.f_code.co_qualname
        elif package != PACKAGE or frame.f_code.co_qualname == "Overdubbed.__call__":
            break
    parts = [] if name.startswith("np.") or module == "builtins" else module.split(".")
    public = [part for i, part in enumerate(parts) if part and not (i and part.startswith("_"))]
    first = name.partition(".")[0]
    homes = [public[:n] for n in range(1, len(public) + 1)]
    home = next((h for h in homes if first in vars(sys.modules.get(".".join(h), object))), public)
    return ".".join([*home, name.removesuffix(".__init__")])
