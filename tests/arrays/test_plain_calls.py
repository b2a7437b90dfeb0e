"""A primitive that is called with nothing to track acts on the caller's own objects."""

import numpy as np
import pytest

import gradrules as gr


def test_arrays_in_containers_are_contiguous_and_all_changes_go_back():
    @gr.primitive
    def advance(state):
        assert state["u"].flags.c_contiguous
        state["u"] += 1
        state["log"].append("done")
        state["t"] = 0.5
        return state

    memory = np.zeros(4)
    state = {"u": (u := memory[::2]), "log": [], "t": 0.0}
    assert advance(state) is state
    assert state["u"] is u and memory.tolist() == [1, 0, 1, 0]
    assert (state["log"], state["t"]) == (["done"], 0.5)


@pytest.mark.parametrize("given", [lambda a: a[::2, 1:], lambda a: a.T[::-1], lambda a: a[:, ::-2]])
@pytest.mark.parametrize(
    "view", [lambda a: a[1:], lambda a: a.T, lambda a: a[::-1, 1], lambda a: a[None, 1, ::-1]]
)
def test_a_view_of_an_argument_is_one_of_the_callers_array(given, view):
    ours, theirs = np.arange(24.0).reshape(4, 6), np.arange(24.0).reshape(4, 6)
    gr.primitive(view)(given(ours))[...] *= -1
    view(given(theirs))[...] *= -1
    assert np.array_equal(ours, theirs)


def test_what_numpy_would_have_copied_stays_a_copy():
    a = np.arange(24.0).reshape(4, 6)[:, :4]
    flat = gr.primitive(lambda x: x.ravel())(a)
    assert np.array_equal(flat, a.ravel()) and not np.shares_memory(flat, a)
