"""Operators whose meaning depends on Python's containers."""

import numpy as np
import pandas as pd
import pytest
from overdubbing.checks import X, check_like_plain

import gradrules as gr


def added_to_a_list(x):
    total = kept = [0.0] * 3
    total += np.ones(3)
    again = [1.0, 2.0, 3.0]
    again += x**2
    return np.sum(np.multiply(total, x)) + np.mean(again) + len(kept)


def added_to_a_list_in_a_loop(x):
    result = 0.0
    for i in range(40):
        total = [1.0, 2.0, 3.0]
        total += np.sin(i * x / 40)
        result = result + np.mean(total)
    return result


@pytest.mark.parametrize("f", [added_to_a_list, added_to_a_list_in_a_loop])
def test_an_array_is_added_to_a_list_and_does_not_extend_it(f):
    check_like_plain(f)


@pytest.mark.parametrize(
    "table", [{0.5, 2}, {0.5: "a", "b": 1}, pd.Index([0.5]), pd.DataFrame({0.5: [1], 2: [3]})]
)
def test_a_tracked_number_is_looked_for_among_keys(table):
    def f(x):
        return 0.25 if x[0] in table else x[0] ** 2

    check_like_plain(f)
    with pytest.warns(gr.DerivativeWarning, match="would flip"):
        assert gr.value_and_gradient(gr.overdub(f))(X - X[0] + 0.5)[0] == 0.25


def test_a_numpy_count_repeats_a_list_in_place():
    def f(x):
        items = same = [x[0] * x[1]]
        items *= np.int64(2)
        return sum(same)

    check_like_plain(f)


def test_a_chain_goes_on_with_the_table_itself():
    def f(x):
        table = {"a": 1}
        return x[0] * x[1] if "a" in table in [table] else x[0]

    check_like_plain(f)
