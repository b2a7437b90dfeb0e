import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import gradrules as gr

X = np.linspace(0.1, 2, 40)


def tall(x):
    return np.concatenate([np.sin(x) * np.roll(x, 1), np.cumsum(x**2)])


def wide(x):
    return np.exp(x[:20]) * x[20:]


class Counting(ThreadPoolExecutor):
    tasks = 0

    def submit(self, *args):
        self.tasks += 1
        return super().submit(*args)


@pytest.mark.parametrize("f", [tall, wide])
@pytest.mark.parametrize(
    "backend",
    [None, gr.Reverse(), gr.Forward(), gr.Forward(7), gr.ComplexStep(), gr.Reverse().fallback()],
)
def test_chunks_are_spread_and_change_nothing(f, backend):
    with Counting(3) as pool:
        found = gr.jacobian(f, backend=backend, executor=pool)(X)
    assert pool.tasks >= 6
    np.testing.assert_array_equal(found, gr.jacobian(f, backend=backend)(X))


def test_containers_aux_and_nesting():
    def f(p, k):
        return {"y": k * p["a"] * p["b"]}, p["b"] + 1

    with ThreadPoolExecutor(2) as pool:
        (value, aux), found = gr.value_and_jacobian(f, has_aux=True, executor=pool)(
            {"a": X, "b": 2.0}, 3
        )
        nested = gr.gradient(lambda x: gr.jacobian(np.square, executor=pool)(x).sum())(X)
    np.testing.assert_equal((value, aux), ({"y": 6 * X}, 3))
    np.testing.assert_equal(found, {"y": {"a": 6 * np.eye(40), "b": 3 * X}})
    np.testing.assert_array_equal(nested, 2)


def test_processes_get_the_rules_for_numpys_functions(numpy_rules_restored):
    gr.scalar_rule(of=np.sin)(lambda y, x: 3.0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = gr.jacobian(np.sin, executor=pool)(X)
    np.testing.assert_array_equal(found, 3 * np.eye(40))


def test_a_progress_bar_only_on_request(capsys):
    with ThreadPoolExecutor(2) as pool:
        gr.jacobian(tall, executor=pool)(X)
    assert capsys.readouterr().err == ""
    found = gr.jacobian(tall, backend=gr.Forward(10), progress=True)(X)
    assert "4/4" in capsys.readouterr().err
    np.testing.assert_array_equal(found, gr.jacobian(tall)(X))


def test_errors_name_the_fix(monkeypatch):
    with pytest.raises(gr.GradRulesError, match="Executor"):
        gr.jacobian(tall, executor=4)
    with pytest.raises(gr.GradRulesError, match="dense"):
        gr.jacobian(tall, backend=gr.Sparse(), progress=True)
    with ThreadPoolExecutor(2) as pool, pytest.raises(gr.EscapeError):
        gr.jacobian(lambda x: float(x[0]), backend=gr.Forward(), executor=pool)(X)
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match=r"gradrules\[progress\].*pip install tqdm"):
        gr.jacobian(tall, progress=True)
