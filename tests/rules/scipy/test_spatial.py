"""Rotations and distances where their formulas are singular."""

import numpy as np
import pytest
from scipy import optimize
from scipy.spatial import KDTree, distance
from scipy.spatial.transform import Rotation, Slerp
from support import SCIPY, assert_close

import gradrules as gr

V, ZERO, EYE = np.array([1.0, 2, 3]), np.zeros(3), np.eye(3)
CROSS_V = np.cross(EYE, V).T  # the Jacobian of w x V
TURN = Rotation.from_rotvec([0.3, -1, 0.5])


def jacobian(f, x):
    found = gr.jacobian(gr.overdub(f), backend=gr.Reverse())(x)
    assert_close(gr.jacobian(gr.overdub(f), backend=gr.Forward())(x), found, noise=1e-14)
    return found


def hessian(f, x):
    return gr.hessian(gr.overdub(f))(x)


def test_zero_rotation_has_the_generators():
    assert_close(jacobian(lambda w: Rotation.from_rotvec(w).apply(V), ZERO), CROSS_V)
    expected = (np.outer(V, EYE[0]) + np.outer(EYE[0], V)) / 2 - V[0] * EYE
    assert_close(hessian(lambda w: Rotation.from_rotvec(w).apply(V)[0], ZERO), expected)


ROUND_TRIPS = {
    "matrix": lambda r: Rotation.from_matrix(r.as_matrix()),
    "euler": lambda r: Rotation.from_euler("xyz", r.as_euler("xyz")),
    "power": lambda r: (r**0.5) ** 2,
    "mean": lambda r: Rotation.concatenate([r, r]).mean(),
    "aligned": lambda r: Rotation.align_vectors(r.apply(EYE), EYE)[0],
    "slerp": lambda r: Slerp([0, 2], Rotation.concatenate([Rotation.identity(), r * r]))(1),
}


@pytest.mark.parametrize("trip", ROUND_TRIPS.values(), ids=ROUND_TRIPS)
def test_round_trip_at_the_identity(trip):
    def f(w):
        back = trip(Rotation.from_rotvec(w))
        return back.as_rotvec() @ V + back.magnitude() ** 2

    assert_close(gr.gradient(gr.overdub(f))(ZERO), V)
    assert_close(gr.hvp(gr.overdub(f))(ZERO, V), 2 * V)


def test_exponent_of_zero_or_one():
    for n in (0.0, 1.0):
        assert_close(jacobian(lambda n: (TURN**n).as_rotvec(), n), TURN.as_rotvec())


def test_half_turn():
    half = np.array([0, 0, np.pi])
    assert_close(jacobian(lambda w: Rotation.from_rotvec(w).as_rotvec(), half), EYE, noise=1e-14)


@pytest.mark.filterwarnings("ignore:Gimbal lock", "ignore:Optimal rotation")
@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda w: Rotation.from_rotvec(w).as_euler("zxz")[0], "gimbal lock"),
        (lambda w: Rotation.align_vectors([V + w, V], [V, V])[0].as_quat()[0], "several"),
        (lambda w: Rotation.align_vectors(V + w, -V)[0].as_quat()[0], "several"),
    ],
)
def test_rotations_that_have_no_derivative(f, cause):
    with pytest.raises(gr.NoRuleError, match=cause):
        gr.gradient(gr.overdub(f))(ZERO)


def test_plain_stack_cannot_be_written_to():
    def f(w):
        Rotation.identity(2)[0] = Rotation.from_rotvec(w)

    with pytest.raises(gr.NoRuleError, match="concatenate"):
        gr.gradient(gr.overdub(f))(V)


def test_prepared_rotation_is_traced_once_and_returned_as_scipys():
    def f(w):
        runs.append(1)
        return TURN * Rotation.from_matrix(Rotation.from_rotvec(w).as_matrix())

    runs = []
    fast = gr.prepare(gr.jacobian(gr.overdub(lambda w: f(w).as_rotvec())), engine="numpy")
    expected = jacobian(lambda w: (TURN * Rotation.from_rotvec(w)).as_rotvec(), V)
    fast(ZERO)
    count = len(runs)
    assert_close(fast(V), expected)
    assert len(runs) == count
    (fast := gr.prepare(f, engine="numpy"))(ZERO)
    assert type(fast(V)) is Rotation
    assert fast(V).approx_equal(f(V))


def test_yule_where_its_numerator_is_zero():
    found = gr.gradient(gr.overdub(lambda u: distance.yule(u, [0, 1, 0])))(np.array([1.0, 1, 0]))
    assert_close(found, [0, -2, 0])


def test_neighbour_that_is_missing_or_coincides():
    def f(points):
        found = KDTree(points).query(ZERO, k=3, distance_upper_bound=5)[0]
        return np.sum(found[np.isfinite(found)] ** 2)

    points = np.array([ZERO, V, 9 * V])
    assert_close(gr.gradient(gr.overdub(f))(points), [ZERO, 2 * V, ZERO])


def test_compiled_callable_that_was_made_from_tracked_values():
    class Subclass(Slerp):
        pass

    def f(t):
        return Subclass([0, t], Rotation.from_rotvec([ZERO, V / 4]))(1).magnitude()

    try:
        assert_close(gr.gradient(gr.overdub(f))(2.0), -np.linalg.norm(V) / 16)
    except gr.NoRuleError:
        assert SCIPY < (1, 17)


def test_rotation_in_the_closure_of_a_solver():
    def f(angle):
        turn = Rotation.from_euler("z", angle)
        return optimize.brentq(lambda x: (Rotation.identity() * turn).apply([x, 1, 0])[0], -9, 9)

    assert_close(gr.gradient(gr.overdub(f))(0.5), 1 / np.cos(0.5) ** 2, 1e-9)


@pytest.mark.parametrize("scale", [1e200, 1e-200, 0])
def test_distance_at_extremes(scale):
    f = gr.overdub(lambda u: distance.euclidean(u, ZERO))
    value, slope = gr.value_and_gradient(f)(scale * V)
    assert_close(value, scale * np.sqrt(14))
    assert_close(slope, V / np.sqrt(14) if scale else ZERO)
