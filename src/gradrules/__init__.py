"""Automatic differentiation for NumPy, built around rules that you write once."""

import typing as _typing
from importlib import import_module as _import_module

from gradrules import passes as passes
from gradrules.arrays.scratch import Scratch
from gradrules.bridges import _finding  # noqa: F401
from gradrules.core import refusals as _refusals  # noqa: F401
from gradrules.core.registering import register_container
from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import (
    NoTangent,
    NotImplementedTangent,
    Thunk,
    ZeroTangent,
    unbroadcast,
)
from gradrules.decorators import grad, grad_from_rule, nondifferentiable, primitive, scalar_rule
from gradrules.dispatch import unruled as _unruled  # noqa: F401
from gradrules.dispatch.library import RuleLibrary, default_library
from gradrules.errors import (
    AmbiguousRuleError,
    DerivativeWarning,
    EscapeError,
    GradRulesError,
    NoRuleError,
    SignatureError,
    StaleWarning,
    TangentError,
)
from gradrules.operators.api import (
    derivative,
    from_inplace,
    gradient,
    hessian,
    hvp,
    jacobian,
    jvp,
    value_and_derivative,
    value_and_gradient,
    value_and_jacobian,
    vjp,
)
from gradrules.operators.backend import Backend
from gradrules.operators.checkpoint import checkpoint
from gradrules.operators.differences import ComplexStep, FiniteDifference
from gradrules.operators.modes import Forward, Reverse, SecondOrder
from gradrules.operators.sparse import Sparse
from gradrules.operators.vmap import vmap
from gradrules.overdubbing.runtime import overdub
from gradrules.program.export import export_c
from gradrules.program.prepare import prepare
from gradrules.program.program import Program
from gradrules.program.recording import trace
from gradrules.ready_made.black_box import finite_difference_rule
from gradrules.ready_made.closures import closure_convert
from gradrules.ready_made.implicit import implicit_rule
from gradrules.ready_made.linear import linear_rule
from gradrules.rules import loading as _loading  # noqa: F401
from gradrules.traces.debug import debug_nans
from gradrules.traces.interpreting import interpret

__all__ = [
    "AmbiguousRuleError",
    "Backend",
    "ComplexStep",
    "DerivativeWarning",
    "EscapeError",
    "FiniteDifference",
    "Forward",
    "GradRulesError",
    "NoRuleError",
    "NoTangent",
    "NotImplementedTangent",
    "Program",
    "Reverse",
    "RuleLibrary",
    "Scratch",
    "SecondOrder",
    "SignatureError",
    "Sparse",
    "StaleWarning",
    "TangentError",
    "Thunk",
    "Tracked",
    "TrackedArray",
    "TrackedScalar",
    "ZeroTangent",
    "checkpoint",
    "closure_convert",
    "debug_nans",
    "default_library",
    "derivative",
    "export_c",
    "finite_difference_rule",
    "from_inplace",
    "grad",
    "grad_from_rule",
    "gradient",
    "hessian",
    "hvp",
    "implicit_rule",
    "interpret",
    "jacobian",
    "jvp",
    "linear_rule",
    "nondifferentiable",
    "overdub",
    "prepare",
    "primitive",
    "register_container",
    "scalar_rule",
    "stop_gradient",
    "trace",
    "unbroadcast",
    "value_and_derivative",
    "value_and_gradient",
    "value_and_jacobian",
    "vjp",
    "vmap",
]


def __dir__() -> list[str]:
    """The public names. Every submodule that is not listed here is private."""
    return [*__all__, "bridges", "distributed", "passes", "testing"]


if _typing.TYPE_CHECKING:  # a type checker that saw __getattr__ would accept any misspelt name
    from gradrules import bridges as bridges
    from gradrules import distributed as distributed
    from gradrules import testing as testing
    from gradrules.core.annotations import Tracked, TrackedArray, TrackedScalar
else:
    from gradrules.tracked import Tracked, TrackedArray, TrackedScalar

    def __getattr__(name):
        if name in ("bridges", "distributed", "testing"):
            return _import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
