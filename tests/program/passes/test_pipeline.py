import numpy as np
import pytest
from support import assert_close

import gradrules as gr
from gradrules.passes import optimise, remove_dead_code
from gradrules.program.passes.factorisations import lu_factors, share_factorisations

A = np.random.default_rng(0).normal(size=(40, 40)) + 9 * np.eye(40)


def f(a):
    return np.linalg.solve(a, a[0]), np.linalg.solve(a.T, a[1]), np.linalg.slogdet(a)[1]


def test_dead_code_goes_and_a_guard_stays():
    def g(x):
        np.sin(x)
        return x if np.cos(x) > 0 else -x

    names = [step.op.__name__ for step in remove_dead_code(gr.trace(g, np.float64(1)))]
    assert names == ["cos", "greater", "guard"]


def test_a_matrix_is_factorised_once():
    program = share_factorisations(optimise(gr.trace(f, A)))
    program.check()
    ops = [step.op for step in program]
    assert ops.count(lu_factors) == 1 and np.linalg.solve not in ops


def test_a_single_use_or_a_small_matrix_is_left():
    for program in (gr.trace(np.linalg.inv, A), gr.trace(f, A[:4, :4])):
        assert share_factorisations(program) is program


@pytest.mark.parametrize(("passes", "shares"), [(None, True), ([optimise], True), ([], False)])
def test_sharing_goes_with_optimise_in_either_engine(passes, shares, engine):
    prepared = gr.prepare(f, engine=engine, passes=passes)
    assert ("lu_factors" in prepared.explain(A)) == shares
    for found, expected in zip(prepared(A + 1), f(A + 1), strict=True):
        assert_close(found, expected)
