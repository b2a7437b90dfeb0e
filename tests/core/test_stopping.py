from collections import deque
from types import SimpleNamespace

import pytest

import gradrules as gr


class Items(list):
    pass


class Entries(dict):
    pass


class Holder:
    def __init__(self, x):
        self.parts = deque([SimpleNamespace(x=x)])


@pytest.mark.parametrize(
    "hold", [lambda x: deque([x]), lambda x: Items([x]), lambda x: Entries(x=x), Holder]
)
def test_what_cannot_be_taken_apart_is_told(hold):
    def f(x):
        gr.stop_gradient(hold(1.0))
        with pytest.warns(gr.DerivativeWarning, match="keeps its derivatives"):
            gr.stop_gradient(hold(x))
        return x

    gr.gradient(f)(1.0)
