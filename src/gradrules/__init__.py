"""Automatic differentiation for NumPy, built around rules that you write once."""

from gradrules import rules as _rules  # noqa: F401
from gradrules.custom.foreign import stop_gradient
from gradrules.decorators import grad, grad_from_rule, nondifferentiable, primitive, scalar_rule
from gradrules.errors import (
    AmbiguousRuleError,
    EscapeError,
    GradRulesError,
    NoRuleError,
    SignatureError,
    TangentError,
)
from gradrules.library import RuleLibrary, default_library
from gradrules.operators.api import derivative, from_inplace, gradient, hessian, hvp, jacobian, jvp, value_and_derivative, value_and_gradient, value_and_jacobian, vjp
from gradrules.operators.backend import Backend
from gradrules.operators.differences import ComplexStep, FiniteDifference
from gradrules.operators.modes import Forward, Reverse, SecondOrder
from gradrules.operators.sparse import Sparse
from gradrules.operators.checkpoint import checkpoint
from gradrules.program.prepare import prepare
from gradrules.scratch import Scratch
from gradrules.tangents import NoTangent, NotImplementedTangent, Thunk, ZeroTangent, unbroadcast
from gradrules.tracked import Tracked, TrackedArray, TrackedScalar

__all__ = [
    "AmbiguousRuleError",
    "EscapeError",
    "GradRulesError",
    "NoRuleError",
    "NoTangent",
    "NotImplementedTangent",
    "RuleLibrary",
    "Scratch",
    "SignatureError",
    "TangentError",
    "Thunk",
    "Tracked",
    "TrackedArray",
    "TrackedScalar",
    "ZeroTangent",
    "default_library",
    "grad",
    "grad_from_rule",
    "gradient",
    "nondifferentiable",
    "prepare",
    "primitive",
    "scalar_rule",
    "stop_gradient",
    "unbroadcast",
    "value_and_gradient",
    "vjp",
    "derivative",
    "from_inplace",
    "hessian",
    "hvp",
    "jacobian",
    "jvp",
    "value_and_derivative",
    "value_and_jacobian",
    "Backend",
    "ComplexStep",
    "FiniteDifference",
    "Forward",
    "Reverse",
    "SecondOrder",
    "Sparse",
    "checkpoint",
]
