import numpy as np
import pytest
from overdubbing.checks import X, check_like_plain

import gradrules as gr

ma = np.ma
DATA = ma.array([1.0, 2.0, 4.0], mask=[0, 1, 0])


class Signal(np.ndarray):
    def __new__(cls, data, rate=2.0):
        new = np.asarray(data, float).view(cls)
        new.rate = rate
        return new

    def __array_finalize__(self, source):
        self.rate = getattr(source, "rate", 1.0)

    @property
    def energy(self):
        return float((self**2).sum()) / self.rate


class Length(np.ndarray):
    """Converts to metres in each ufunc."""

    scale = 1.0

    def __array_finalize__(self, source):
        self.scale = getattr(source, "scale", 1.0)

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        inputs = [x.view(np.ndarray) * x.scale if isinstance(x, Length) else x for x in inputs]
        return np.asarray(super().__array_ufunc__(ufunc, method, *inputs, **options)).view(Length)

    def __getitem__(self, index):
        return centimetres(super().__getitem__(index))


def centimetres(x):
    length = np.array(x, ndmin=1).view(Length)
    length.scale = 0.01
    return length


def filled_signal(x):
    signal = Signal(np.ones(4), 5.0)
    tail = signal[1:]
    signal[1:] = x
    signal *= x[0]
    return tail.energy + signal.T.rate


def written_through(x):
    y = 2 * x
    Signal(y)[0] = x[1] ** 2
    return y @ y


def masked_writes(x):
    m = ma.zeros(3)
    m[:] = x
    m[1] = ma.masked
    m += x
    return m.prod() + m.filled(5.0) @ x


CASES = [
    lambda x: Signal(x).energy,
    lambda x: (np.sin(Signal(x, 3.0))[1:] * x[0]).energy,
    lambda x: (x * Signal([1, 2, 3], 4.0)).reshape(3, 1).T.copy().energy,
    lambda x: float(np.mean(Signal(x)) + np.std(Signal(x)) + Signal(x).max() + Signal(x) @ x),
    lambda x: np.concatenate([Signal(x), x]).sum() + sum(v * v for v in Signal(x)),
    lambda x: np.asanyarray(Signal(x)).rate * np.linalg.norm(Signal(x)) * np.cumsum(Signal(x))[1],
    lambda x: Signal(x)[Signal(x) > 0.5].energy + np.where(Signal(x) > 1, x, 0).sum(),
    filled_signal,
    written_through,
    lambda x: np.asarray(centimetres(x) + x).sum(),
    lambda x: float((x[0] * centimetres(x)[1] ** 2).sum()),
    lambda x: np.sum((DATA - x) ** 2),
    lambda x: np.mean((x - DATA) ** 2) + (x * DATA).std(),
    lambda x: ma.log(ma.array(x) - 0.5).sum() + ma.masked_greater(x, 1).mean(),
    lambda x: ma.average(DATA, weights=x) + ma.dot(DATA, x) + ma.median(x * DATA),
    lambda x: np.sqrt(DATA * x).compressed() @ x[:2] + (DATA / x).max() + (DATA * x).cumsum()[2],
    lambda x: ma.masked_invalid(x * [1, np.nan, 2]).sum() + ma.concatenate([DATA, x]).var(),
    masked_writes,
    lambda x: (np.matrix(x) * np.matrix(x).T)[0, 0],
    lambda x: (np.matrix(np.diag(x)) * np.matrix([[1.0], [2], [3]]) * x[0]).sum(),
    lambda x: (np.matrix(np.outer(x, x) + np.eye(3)).I ** 2)[0, 1],
]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("case", range(len(CASES)))
def test_like_the_plain_call(case):
    check_like_plain(CASES[case])


def test_an_instance_that_is_kept_ends_with_its_values():
    kept = []
    gr.gradient(gr.overdub(lambda x: kept.append(Signal(2 * x, 7.0)) or x[0]))(X)
    assert (type(kept[0]), kept[0].rate, kept[0].tolist()) == (Signal, 7, (2 * X).tolist())


def test_a_result():
    assert gr.jacobian(gr.overdub(lambda x: Signal(x) * 2))(X).tolist() == (2 * np.eye(3)).tolist()
    with pytest.raises(gr.NoRuleError, match="mask would be lost"):
        gr.jacobian(gr.overdub(lambda x: DATA * x))(X)
