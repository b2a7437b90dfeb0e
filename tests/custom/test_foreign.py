import numpy as np
import pytest
from support import foreign

import gradrules as gr
from gradrules.custom.foreign import FAILED, attempt
from gradrules.rules.numpy import reductions


@pytest.mark.filterwarnings("error")
def test_code_that_cannot_take_boxes_is_sealed_quietly():
    rule = gr.grad(lambda x: (foreign(x) ** 2, lambda g: (2 * g * foreign(x),)))
    assert gr.prepare(gr.gradient(rule), engine="numpy")(3.0) == 6
    assert attempt(lambda: None + 1) is FAILED


def test_a_bug_of_ours_is_not_hidden(monkeypatch):
    monkeypatch.delattr(reductions, "axes_of")
    rule = gr.grad(lambda x: (np.sum(x * x), lambda g: (2 * g * x,)))
    with pytest.warns(RuntimeWarning, match=r"(?s)its own code.*test_foreign.py.*NameError"):
        assert gr.prepare(gr.gradient(rule), engine="numpy")(np.ones(2)).tolist() == [2, 2]
