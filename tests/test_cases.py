"""Whole objectives, and the inputs on which differentiation libraries are known to go wrong."""

import numpy as np
import pytest
from cases import faults, programs
from support import assert_close

import gradrules as gr

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["reverse", "forward", "native", "numpy"])
def gradient_at(request):
    def call(f, x):
        gradient = gr.value_and_gradient(f, backend={"forward": gr.Forward()}.get(request.param))
        if request.param in ("native", "numpy"):
            gradient = gr.prepare(gradient, engine=request.param)
            gradient(x * 1.01 + 0.002)
        return gradient(x)

    return call


@pytest.mark.parametrize("case", faults.CASES, ids=lambda case: case["name"])
def test_known_faults(case, gradient_at):
    try:
        found = np.asarray(gradient_at(case["f"], case["x"])[1])
    except gr.GradRulesError:
        assert case["demand"] == "loud"
        return
    expected = np.asarray(case["expected"])
    right = abs(found - expected) <= np.where(expected == 0, 1e-12, 1e-9 * abs(expected))
    assert np.all(right | (np.isnan(found) & (case["demand"] == "limit"))), found


@pytest.mark.parametrize(
    ("program", "overdubbed"),
    [
        pytest.param(p, overdubbed, id=p["name"] + "-overdubbed" * overdubbed)
        for p in programs.PROGRAMS
        for overdubbed in (True, False)[: 1 + (p["tier"] == "protocol")]
    ],
)
def test_unmodified_programs(program, overdubbed, gradient_at):
    f = gr.overdub(program["f"]) if overdubbed else program["f"]
    value, found = gradient_at(f, program["x"])
    assert_close(value, program["f"](program["x"]))
    assert_close(found, programs.reference(program), program["tol"])
