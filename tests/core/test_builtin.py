"""One registry, one order of lookup, and one place for what is known of an operation."""

import inspect
import math
import subprocess
import sys

import numpy as np
import pytest
import scipy.linalg
from support import since

import gradrules as gr
from gradrules.core import builtin
from gradrules.core.numpy_signatures import _ALIKE
from gradrules.core.operation import operation
from gradrules.traces.dependence import Dependence


def test_one_declaration_serves_every_trace_and_the_native_engine():
    batches = []

    @operation
    def swapped(x):
        return x[..., ::-1].copy()

    @builtin.grad(
        swapped,
        linear=True,
        rearranges=True,
        batch=lambda batch, x: batches.append(batch.size) or swapped.bind(x._node),
        sparsity=Dependence.moved,
        lower=lambda low, step, x: low.view(low.operand(x), x.shape, ((0, -1, x.shape[0] - 1),)),
    )
    def rule(x):
        return swapped.bind(x), lambda g: (swapped.bind(g),)

    x, flip = np.arange(3.0), np.eye(3)[::-1]
    assert (gr.jacobian(swapped.bind, backend=gr.Forward())(x) == flip).all() and batches == [3]
    assert gr.jacobian(swapped.bind, backend=gr.Sparse())(x).nnz == 3
    prepared = gr.prepare(swapped.bind, engine="native")
    assert prepared(x).tolist() == [2, 1, 0] and "Python calls: none" in prepared.explain(x)


def test_a_decorator_means_the_same_in_any_module():
    solver = gr.primitive(lambda x: x)

    def rule(x):
        return x, lambda g: (g, g)

    rule.__module__ = "gradrules.rules.numpy.arithmetic"
    gr.grad(of=solver)(rule)
    with pytest.raises(gr.TangentError, match="2 tangents"):
        gr.gradient(solver)(1.0)


@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [(math.tanh, 0.0, 1), (np.tanh, 0.0, 1), (scipy.linalg.norm, -1.0, -1)],
)
def test_the_built_in_rule_comes_last(function, x, slope):
    op, wrapped = operation(function), gr.primitive(function)
    try:
        assert gr.gradient(wrapped)(x) == slope

        @gr.grad(of=wrapped)
        def only_for_singles(a: np.float32):
            return wrapped(a), lambda g: (7 * g,)

        for f in (wrapped, gr.overdub(lambda x: function(x))):
            assert gr.gradient(f)(np.float32(x)) == 7
            assert gr.gradient(f)(x) == slope
    finally:
        op.rules = None
        op.rules_changed()


PRIVATE_NAMES_GONE = """
import numpy as np, scipy.special as s, scipy.special._ufuncs as private
from numpy._core import umath

for name in "_lambertw _sinpi _cospi _igam_fac _beta_pdf".split():
    vars(private).pop(name, None)
clip = vars(umath).pop("clip")
del umath._ones_like

import gradrules as gr

umath.clip = clip  # NumPy itself needs it

for f in (s.erf, s.psi, s.rgamma, lambda x: s.fresnel(x)[0], lambda x: np.clip(x, -1, 1),
          lambda x: s.gammainc(30, 29 - x), lambda x: s.betainc(30, 40, -x)):
    slope = (f(-0.4 + 1e-6) - f(-0.4 - 1e-6)) / 2e-6
    assert abs(gr.gradient(f)(-0.4) / slope - 1) < 1e-7, f
"""


def test_a_private_name_that_goes_missing_costs_no_other_rule():
    subprocess.run([sys.executable, "-c", PRIVATE_NAMES_GONE], check=True)


@since((2, 4))
@pytest.mark.parametrize("function", _ALIKE, ids=lambda f: f.__name__)
def test_the_signatures_for_older_numpy_are_numpys(function):
    def form(f):
        parameters = inspect.signature(f).parameters.values()
        return [(p.kind, p.default, p.kind is p.POSITIONAL_ONLY or p.name) for p in parameters]

    assert form(_ALIKE[function]) == form(function)
