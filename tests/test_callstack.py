"""How messages name the user's line."""

import sys
from types import SimpleNamespace

import pytest

import gradrules as gr

PATH = "/tmp/ipykernel_1/3939106313.py"


@pytest.mark.parametrize(
    ("cells", "shown"), [({PATH: ("Cell", "In[7]")}, "In[7]"), (None, "313.py")]
)
def test_a_notebooks_cell_is_named_by_its_number(monkeypatch, cells, shown):
    shell = cells and SimpleNamespace(compile=SimpleNamespace(format_code_name=cells.get))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    cell = "def f(x):\n    return float(x)\ndef g(x):\n    return x if x == 0 else 2 * x\n"
    exec(compile(cell, PATH, "exec"), names := {"__name__": "__main__"})
    with pytest.raises(gr.EscapeError) as error:
        gr.gradient(names["f"])(1.0)
    assert str(error.value).endswith(f"{shown}:2")
    with pytest.warns(gr.DerivativeWarning) as told:
        gr.gradient(names["g"])(0.0)
    assert f"{shown}:4" in str(told[0].message)
