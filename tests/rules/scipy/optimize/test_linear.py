import numpy as np
import pytest
from scipy import optimize, sparse
from support import assert_close

import gradrules as gr

from .modes import check_refusal, check_slope, replayed

A = np.array([[1.0, 0], [1, 0], [0, 1]])


@pytest.mark.parametrize("unit", [1, 1e-12])
def test_nnls_has_no_absolute_tolerance(unit):
    def f(s):
        return optimize.nnls(A, unit * np.array([s, 1, s - 2]))[0].sum() / unit

    assert_close(replayed(f, [1.0, 3.0]), [0.5, 1.5], 1e-9)


def test_the_square_of_an_exact_fits_norm():
    hessian = gr.hessian(gr.overdub(lambda s: optimize.nnls(A, np.array([s, 1, 1]))[1] ** 2))
    assert_close(hessian(1.0), 1, 1e-9)


def test_a_sparse_matrix():
    def f(s):
        return optimize.lsq_linear(s * sparse.csr_array(A), [1, 1, 9], (0, 2)).x

    check_slope(f, 2.0, [-0.25, 0])


def test_a_transport_with_redundant_equations():
    sums = np.r_[np.kron(np.eye(2), np.ones(2)), np.kron(np.ones(2), np.eye(2))]
    check_slope(lambda s: optimize.linprog([s, 3, 4, s], A_eq=sums, b_eq=np.ones(4)).fun, 1.0, 2)


def test_equal_data_that_do_not_move_are_no_tie():
    check_slope(
        lambda w: optimize.isotonic_regression([0, 0, 3, 1], weights=[w, 1, w, 1]).x[2], 1.0, 0.5
    )


REFUSED = {
    "weakly active": lambda s: optimize.nnls(A, np.array([1, 1, s - 1]))[0],
    "linprog found": lambda s: optimize.linprog([1], [[-1]], [-s], bounds=(1, None)).fun,
    "integrality": lambda s: optimize.linprog([s], integrality=[1]).fun,
    "tie": lambda s: optimize.isotonic_regression([1, s, 3]).x,
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    check_refusal(REFUSED[message], 1.0, message)
