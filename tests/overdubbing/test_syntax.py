import importlib
import linecache
import math
import runpy
import traceback

import pytest
from overdubbing import constructs

import gradrules as gr


@pytest.mark.parametrize("f", constructs.ALL)
def test_python_behaves_the_same(f):
    expected, found = f(2.0), []
    assert gr.overdub(f)(2.0) == expected
    # Inside a trace, calls of C functions are adapted as well.
    gr.gradient(lambda x: found.append(gr.overdub(f)(2.0)) or x)(1.0)
    assert found == [expected]


def test_a_traceback_shows_the_users_lines():
    def inner(x):
        raise KeyError(math.sin(x))

    def outer(x):
        return 1 + inner(x)

    with pytest.raises(KeyError) as caught:
        gr.gradient(gr.overdub(outer))(1.0)
    lines = [frame.line for frame in traceback.extract_tb(caught.tb)[-2:]]
    assert lines == ["return 1 + inner(x)", "raise KeyError(math.sin(x))"]


def test_a_notebook_cell():
    import ast

    cell = "import math\ndef f(x):\n    return math.sin(x)\n"
    linecache.cache["<cell-1>"] = (len(cell), None, cell.splitlines(True), "<cell-1>")
    names = {"__name__": "__main__"}
    for statement in ast.parse(cell).body:
        exec(compile(ast.Module([statement], []), "<cell-1>", "exec"), names)
    assert gr.gradient(gr.overdub(names["f"]))(0.0) == 1


def test_missing_source():
    f, g = eval("lambda x: 2 * x, lambda x: math.sin(x)")
    assert gr.gradient(gr.overdub(f))(1.0) == 2
    with pytest.raises(gr.EscapeError, match="source is not available"):
        gr.gradient(gr.overdub(g))(1.0)


def test_source_that_was_edited_after_loading(tmp_path, monkeypatch):
    source = "import math\ndef f(x):\n    return 2 * x\ndef g(x):\n    return 2 * math.sin(x)\n"
    (tmp_path / "edited.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("edited")
    (tmp_path / "edited.py").write_text(source.replace("2", "3"))
    assert gr.gradient(gr.overdub(module.f))(1.0) == 2
    with pytest.raises(gr.EscapeError, match="does not match"):
        gr.gradient(gr.overdub(module.g))(1.0)


def test_a_lambda_in_the_header_of_a_statement_of_one_line(tmp_path):
    script = tmp_path / "one_line.py"
    script.write_text(
        "import math, gradrules as gr\n"
        "for f in [lambda x: math.sin(x)]: slope = gr.gradient(gr.overdub(f))(0.0)\n"
    )
    assert runpy.run_path(str(script))["slope"] == 1
