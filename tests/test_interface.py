"""The public names and signatures. Users depend on them: add to them, never change them."""

import inspect
import subprocess
import sys

import pytest
from interface import check_module, spelled

import gradrules as gr

OPTIONS = "f, argnums=0, *, has_aux=False, backend=None"
SPREAD = f"{OPTIONS}, executor=None, progress=False"
UNPINNED = None  # users do not call it

MODULES = {
    "gradrules": {
        # Declaring rules
        "primitive": "_=Ellipsis, /, *, mutates=(), native=None",
        "grad": "*_, of=None, mode='reverse', mutates=(), opaque=False, **_",
        "scalar_rule": "*_, of=None, opaque=False",
        "grad_from_rule": "*_, of=None, library=None, rule=None, opaque=False",
        "nondifferentiable": "_, /",
        "stop_gradient": "_, /",
        "closure_convert": "_, /, *_",
        "register_container": "_, _, _, /",
        "RuleLibrary": "name",
        "default_library": UNPINNED,
        "implicit_rule": "residual",
        "linear_rule": "adjoint",
        "finite_difference_rule": "",
        # Tracked values and tangents
        "Tracked": UNPINNED,
        "TrackedArray": UNPINNED,
        "TrackedScalar": UNPINNED,
        "NoTangent": "",
        "ZeroTangent": "",
        "NotImplementedTangent": "reason=''",
        "Thunk": "_, /",
        "unbroadcast": "g, like",
        # Operators
        "gradient": OPTIONS,
        "value_and_gradient": OPTIONS,
        "derivative": OPTIONS,
        "value_and_derivative": OPTIONS,
        "hessian": OPTIONS,
        "jacobian": SPREAD,
        "value_and_jacobian": SPREAD,
        "hvp": "f, *, backend=None",
        "vjp": "_, /, *_, backend=None",
        "jvp": "f, args, tangents, *, backend=None",
        "Scratch": "buffer",
        "from_inplace": "f, like",
        "checkpoint": "_, /",
        "vmap": "f, in_axes=0, out_axes=0",
        "debug_nans": "",
        # Backends
        "Backend": "",
        "Reverse": "",
        "Forward": "chunk=None",
        "SecondOrder": "outer, inner",
        "FiniteDifference": "",
        "ComplexStep": "",
        "Sparse": "inner=None, pattern=None",
        # Transformations
        "overdub": "_, /",
        "prepare": "_, /, *, engine='auto', passes=None, changes='warn'",
        "export_c": "_, /, *_, name, directory='.'",
        "interpret": "f, handler",
        "trace": "_, /, *_, **_",
        "Program": UNPINNED,
        # Errors
        "GradRulesError": "message",
        "AmbiguousRuleError": "message",
        "DerivativeWarning": None,
        "StaleWarning": None,
        "EscapeError": "message",
        "NoRuleError": "message",
        "SignatureError": "message",
        "TangentError": "message",
    },
    "gradrules.testing": {
        "check_rule": "_, /, *_, **_",
        "check_gradient": "_, /, *_",
        "check_backend": "backend, *, xp=numpy, tolerance=1e-05",
    },
    "gradrules.passes": dict.fromkeys(["optimise", "remove_dead_code", "simplify"], "program"),
    "gradrules.distributed": {"sum_over": "fun, shards, client"},
}

OPERATORS = ["derivative", "gradient", "jacobian"]
METHODS = {
    type(gr.prepare(abs)): {
        "explain": "_, /, *_, **_",
        "into": "_, _, /, *_, **_",
        "reset": "self",
    },
    gr.Program: {
        "check": "self",
        "producer": "self, value",
        "rewrite": "self, change",
    },
    gr.RuleLibrary: dict.fromkeys(
        ["frule", "rrule", "scalar_rule"], "_, _, /, *, opaque=False, examples=()"
    ),
    gr.Backend: {
        **dict.fromkeys([*OPERATORS, "hessian"], "_, _, _, /"),
        **{f"value_and_{name}": "_, _, _, /" for name in OPERATORS},
        "hvp": "_, _, _, _, /",
        "jvp": "_, _, _, _, /",
        "vjp": "_, _, /, *_",
        "fallback": "self",
    },
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_has_these_names_and_signatures(name):
    check_module(name, MODULES[name])


@pytest.mark.parametrize("cls", METHODS, ids=lambda cls: cls.__name__)
def test_a_class_has_these_methods(cls):
    methods = inspect.getmembers(cls, inspect.isfunction)
    assert {name: spelled(f) for name, f in methods if name[0] != "_"} == METHODS[cls]


def test_the_package_lists_only_what_is_public():
    submodules = {"bridges", "distributed", "passes", "testing"}
    assert set(dir(gr)) == {*MODULES["gradrules"], *submodules}


def test_all_that_the_package_lists_is_there_after_importing_it():
    script = "import gradrules as gr; [getattr(gr, name) for name in dir(gr)]; gr.gradeint"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "module 'gradrules' has no attribute 'gradeint'" in done.stderr


def test_every_error_is_also_a_built_in_one():
    errors = [getattr(gr, name) for name in gr.__all__ if name.endswith("Error")]
    for error in set(errors) - {gr.GradRulesError}:
        assert issubclass(error, gr.GradRulesError)
        assert issubclass(error, (TypeError, ValueError, NotImplementedError))
