import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
from distributed import Client, LocalCluster

import gradrules as gr
from gradrules.distributed import sum_over

DATA = np.random.default_rng(0).normal(size=(60, 3))
SHARDS = np.split(DATA, 6)
X = np.array([0.5, -1.0, 2.0])


@pytest.fixture(scope="module")
def client():
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    quiet = {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False}}
    with LocalCluster(n_workers=2, **local, **quiet) as cluster:
        with Client(cluster, set_as_default=False) as client:
            yield client


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        gr.prepare,
        lambda f: gr.prepare(gr.value_and_gradient(f)),
        lambda f: lambda *args: gr.value_and_gradient(f)(*args),
    ],
)
def test_sums_values_and_containers_of_gradients(client, wrap):
    fun = wrap(lambda p, rows, k: k * np.sum((rows @ p["w"]) ** 2) + p["b"])
    shards = [client.submit(np.copy, SHARDS[0]), *SHARDS[1:]]
    value, gradient = sum_over(fun, shards, client)({"w": X, "b": 1.0, "n": 7}, 0.5)
    np.testing.assert_allclose(value, 0.5 * np.sum((DATA @ X) ** 2) + 6, rtol=1e-13)
    np.testing.assert_allclose(gradient["w"], DATA.T @ DATA @ X, rtol=1e-13)
    assert (gradient["b"], gradient["n"]) == (6, None)


def test_shards_are_sent_once_and_workers_trace_once(client, tmp_path):
    log = tmp_path / "log"

    def note(word):
        with log.open("a") as file:
            file.write(f"{word}\n")

    class Shard:
        def __reduce__(self):
            note("sent")
            return np.ones, (3,)

    def term(x, shard):
        note("traced")
        return x @ shard

    fun = sum_over(gr.prepare(gr.value_and_gradient(term)), [Shard() for _ in range(4)], client)
    assert [fun(k * X)[0] for k in range(5)] == [0, 6, 12, 18, 24]
    assert sorted(log.read_text().split()) == ["sent"] * 4 + ["traced"] * 2


def test_jacobian_on_dasks_executor(client):
    found = gr.jacobian(lambda x: x**2, executor=client.get_executor())(X)
    np.testing.assert_array_equal(found, np.diag(2 * X))


def test_errors_name_the_fix(client, monkeypatch):
    with pytest.raises(gr.GradRulesError, match="no shards"):
        sum_over(np.dot, [], client)
    with pytest.raises(gr.GradRulesError, match="Client"):
        sum_over(np.dot, SHARDS, None)
    with pytest.raises(gr.GradRulesError, match="real scalar"):
        sum_over(np.multiply, SHARDS, client)(X)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ImportError, match=r"gradrules\[dask\]"):
        sum_over(np.dot, SHARDS, client)


def test_killing_a_worker_midway_changes_no_result(client, tmp_path):
    def term(x, rows, hold):
        if hold:
            (tmp_path / str(os.getpid())).touch()
            while not (tmp_path / "go").exists():
                time.sleep(0.01)
        return np.sum(np.sin(rows @ x))

    fun = sum_over(term, SHARDS, client)
    expected = fun(X, False)
    victim = min(client.run(os.getpid).values())
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(fun, X, True)
        try:
            deadline = time.monotonic() + 30
            while not (tmp_path / str(victim)).exists():
                assert time.monotonic() < deadline
                time.sleep(0.01)
            os.kill(victim, signal.SIGKILL)
        finally:
            (tmp_path / "go").touch()
        np.testing.assert_equal(running.result(60), expected)
    np.testing.assert_equal(fun(X, False), expected)


def test_a_prepared_function_lands_with_its_rules(numpy_rules_restored):
    gr.scalar_rule(of=np.sin)(lambda y, x: 3.0)
    ruled = gr.grad(lambda x: (4 * x, lambda g: (5 * g,)))
    fun = gr.prepare(gr.gradient(lambda x: np.sin(ruled(x))))
    assert fun(1.0) == 15
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(2.0))"
    found = subprocess.check_output([sys.executable, "-c", script], input=cloudpickle.dumps(fun))
    assert float(found) == 15


@gr.prepare
def decorated(x):
    return 2 * x


def test_a_decorated_function_pickles_by_name():
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_a_write_to_a_shard_does_not_last(client):
    def fun(x, rows):
        rows *= 2
        return np.sum(rows @ x)

    total = sum_over(fun, SHARDS, client)
    for _ in range(2):
        np.testing.assert_allclose(total(X)[1], 2 * DATA.sum(axis=0))


def test_a_workers_warning_comes_back(client):
    def fun(x, rows):
        backend = gr.FiniteDifference()
        return gr.value_and_gradient(lambda x: np.sin(1e5 * x), backend=backend)(x)

    with pytest.warns(gr.DerivativeWarning, match="two sure digits") as told:
        sum_over(fun, SHARDS, client)(1.0)
    assert len(told) == 1
