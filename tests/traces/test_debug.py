import inspect
import threading

import numpy as np
import pytest

import gradrules as gr

X = np.array([0.0, 4.0])
modes = pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])


def model(x):
    harmless = np.sqrt(np.where(x > 1, x, 0.0))
    bad = np.sqrt(x)
    return np.sum(harmless + 2 * bad + np.sqrt(np.where(x > 1, x, 0.0)))


BAD = f"np.sqrt at test_debug.py:{inspect.getsourcelines(model)[1] + 2}"


@modes
@pytest.mark.parametrize("operator", [gr.gradient, gr.jacobian, gr.hessian])
def test_names_the_operation_and_line(backend, operator):
    with gr.debug_nans(), pytest.raises(FloatingPointError, match=BAD) as caught:
        operator(model, backend=backend)(X)
    assert isinstance(caught.value, gr.GradRulesError)


def test_the_source_is_found_for_a_prepared_function():
    prepared = gr.prepare(gr.gradient(model), engine="numpy")
    assert np.isinf(prepared(X)[0])
    with gr.debug_nans(), pytest.raises(FloatingPointError, match=BAD):
        prepared(X)
    assert np.isinf(prepared(X)[0])


@modes
def test_dropped_elements_are_no_fault(backend):
    f = gr.gradient(lambda x: np.sum(np.where(x > 0, np.sqrt(x), 0)), backend=backend)
    with gr.debug_nans():
        assert f(X).tolist() == [0, 0.25]


@modes
def test_names_a_rule(backend):
    @gr.grad
    def spoiled(x):
        return x, lambda g: (g * np.nan,)

    with gr.debug_nans(), pytest.raises(FloatingPointError, match=r"NaN in the rule spoiled"):
        gr.gradient(lambda x: np.sin(spoiled(x)), backend=backend)(1.0)


def test_names_the_source_of_a_nan_value():
    with gr.debug_nans(), np.errstate(all="ignore"):
        with pytest.raises(FloatingPointError, match=r"starting with np\.log"):
            gr.gradient(lambda x: np.sin(np.log(x)))(-1.0)


def test_other_threads_are_unaffected():
    found = []
    with gr.debug_nans():
        thread = threading.Thread(target=lambda: found.append(gr.gradient(model)(X)))
        thread.start()
        thread.join()
    assert np.isinf(found[0][0])


def test_the_same_code_runs():
    """A checkpoint still computes again, and a prepared function still replays."""
    calls = []
    step = gr.checkpoint(lambda x: calls.append(1) or np.sin(x))
    gradient = gr.gradient(lambda x: np.sum(step(x)))
    prepared = gr.prepare(gradient, engine="numpy")
    prepared(X)
    calls.clear()
    with gr.debug_nans():
        assert (gradient(X) == np.cos(X)).all() and len(calls) == 2
        assert (prepared(X) == np.cos(X)).all() and len(calls) == 2


def test_the_source_is_found_inside_a_checkpoint():
    with gr.debug_nans(), pytest.raises(FloatingPointError, match=BAD):
        gr.gradient(gr.checkpoint(model))(X)


def test_a_fault_of_the_replay_alone_is_told():
    def spoil(program):
        return program.rewrite(lambda step: np.full(2, np.nan) if step.op is np.cos else None)

    prepared = gr.prepare(gr.gradient(lambda x: np.sum(np.sin(x))), engine="numpy", passes=[spoil])
    with gr.debug_nans(), pytest.raises(FloatingPointError, match=r"replay .* is NaN"):
        prepared(X)


def test_any_number_of_harmless_sources():
    def f(x):
        total = model(x)
        for _ in range(80):
            total = total + np.sum(np.sqrt(np.where(x > 1, x, 0.0)))
        return total

    with gr.debug_nans(), pytest.raises(FloatingPointError, match=BAD):
        gr.gradient(f)(X)
