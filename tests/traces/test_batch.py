import numpy as np
import pytest
from support import assert_close

import gradrules as gr
from gradrules.traces.batch import Batch, in_any_member

STACK = np.random.default_rng(0).normal(size=(4, 3, 3))
A = np.eye(3) + 0.1


def written(x):
    y = np.copy(x)
    y[[0, 2], [1, 1]] = x[0, :2]
    return y


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sin(x) * A[0],
        lambda x: np.sum(x, -1) + np.cumsum(x, 0),
        lambda x: x.T.reshape(9)[::2],
        lambda x: x[None, [0, 1], None, [2, 2]],
        lambda x: A @ x[0] + x[1] @ A + (x @ x)[2],
        lambda x: np.linalg.solve(A, x) + np.linalg.solve(x, A),
        lambda x: np.concatenate([x, np.stack([x[0], A[0]])]),
        lambda x: np.broadcast_to(x[0, 0], (2, 2)).astype(np.float32),
        np.linalg.det,
        written,
    ],
)
def test_a_stack_gives_what_each_member_would(f):
    with Batch(len(STACK)) as batch:
        found = batch.stack(f(batch.member(STACK)))
    assert_close(found, np.stack([f(x) for x in STACK]))


def test_members_must_agree_on_a_decision():
    with Batch(2) as batch:
        x = batch.member(np.array([1.0, 3.0]))
        assert x > 0 and not x > 5 and in_any_member(x > 2)
    with pytest.raises(gr.EscapeError, match="no one value"), Batch(2) as batch:
        bool(batch.member(np.array([1.0, 3.0])) > 2)
