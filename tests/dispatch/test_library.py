"""A library's scalar rules and examples. The rules say 3 where the truth is 2."""

import math
import pickle

import numpy as np
import pytest
from packages import install, python
from support import assert_close, foreign

import gradrules as gr

X = np.array([0.5, -1.0, 2.0])


def scaled_square(x, k=2.0):
    return foreign(k) * foreign(x) ** 2


def partials(y, x, k):
    return 3 * k * x, x * x


@pytest.mark.parametrize("backend", [gr.Reverse(), gr.Forward()])
def test_a_scalar_rule_serves_every_mode(backend, engine):
    library = gr.RuleLibrary("test")
    assert library.scalar_rule(scaled_square)(partials) is partials

    @gr.grad_from_rule(of=scaled_square, library=library)
    def f(x, k=2.0): ...

    total = gr.gradient(lambda x, k: np.sum(f(x, k=k)), (0, 1), backend=backend)
    for run in (total, gr.prepare(total, engine=engine)):
        run(X + 1, 1.0)
        in_x, in_k = run(X, 5.0)
        assert_close(in_x, 15 * X)
        assert_close(in_k, X @ X)
    assert gr.hessian(f, backend=backend)(1.0) == 6


def test_two_stubs_that_lead_to_one_scalar_rule_do_not_tie():
    library, f = gr.RuleLibrary("test"), gr.primitive(lambda x, k: k * x * x)
    library.scalar_rule(f)(partials)

    @gr.grad_from_rule(of=f, library=library)
    def first(x: gr.Tracked, k): ...

    @gr.grad_from_rule(of=f, library=library)
    def second(x, k: gr.Tracked): ...

    assert gr.gradient(f, (0, 1))(1.0, 2.0) == (6, 1)


def test_an_installed_scalar_rule(tmp_path):
    source = "import gradrules as gr\ndef f(x): return 2 * float(x)\nRULES = gr.RuleLibrary('own')"
    install(tmp_path, "own", {"own": f"{source}\nRULES.scalar_rule(f)(lambda y, x: 3.0)"})
    code = "import own, gradrules as gr; f = gr.primitive(own.f)\n"
    code += "print(gr.gradient(f)(1.0), gr.jvp(f, (1.0,), (1.0,))[1])"
    assert python(tmp_path, "-c", code).stdout == "3.0 3.0\n"


def test_a_scalar_rule_needs_a_function_and_its_arguments():
    with pytest.raises(gr.SignatureError, match=r"@lib.scalar_rule\(f\)"):
        gr.RuleLibrary("test").scalar_rule(3)
    with pytest.raises(gr.SignatureError, match="the result, then the arguments"):
        gr.RuleLibrary("test").scalar_rule(math.erf)(lambda y: y)


@pytest.mark.parametrize("examples", [(1.0, 0.3), [[1.0]], X, 1.0, lambda f: f(1.0)])
def test_examples_of_another_form_are_refused_where_they_are_declared(examples):
    with pytest.raises(gr.SignatureError, match="a list of calls"):
        gr.RuleLibrary("test").rrule(math.erf, examples=examples)


def test_examples_do_not_keep_a_library_from_pickling():
    library = gr.RuleLibrary("test")
    library.scalar_rule(scaled_square, examples=[lambda f: f(1.0)])(partials)
    f = gr.grad_from_rule(of=scaled_square, library=pickle.loads(pickle.dumps(library)))
    assert gr.gradient(f(lambda x, k=2.0: ...))(1.0) == 6
