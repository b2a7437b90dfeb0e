import os
import re
import subprocess
import sys

import numpy as np

from . import coverage


def test_every_function_and_ufunc_is_in_a_class():
    everything = [*coverage.functions(), *coverage.ufuncs()]
    assert [f for f in everything if coverage.classify(f) is None] == []


def test_enough_is_differentiable():
    names = {
        (f.__module__, f.__name__)
        for f in coverage.functions()
        if coverage.classify(f) == "differentiable"
    }
    assert len(names) >= 175


def test_a_float_ufunc_has_no_derivative_only_if_it_is_a_step_function():
    others = {
        u.__name__
        for u in coverage.ufuncs()
        if any(t.endswith("->d") for t in u.types) and coverage.classify(u) != "differentiable"
    }
    assert others <= {
        "floor",
        "ceil",
        "trunc",
        "rint",
        "floor_divide",
        "spacing",
        "_ones_like",
        "sign",
    }


def test_the_docs_list_what_the_registry_holds():
    def entries(text):
        rows = re.findall(r"^\| ([a-z ]+) \| \d+ \| (.*) \|$", text, re.MULTILINE)
        return {(kind, name) for kind, names in rows for name in re.findall(r"`(\w+)`", names)}

    documented, registered = entries(coverage.PAGE.read_text()), entries(coverage.table())
    # Other versions of NumPy have a few other names.
    known = {name for _, name in documented} & {name for _, name in registered}
    assert {e for e in documented ^ registered if e[1] in known} == set()
    assert len(known) > 0.98 * len({name for _, name in registered})


def test_the_docs_list_the_calls_of_scipy_that_are_tested():
    documented = coverage.SCIPY_PAGE.read_text().partition(coverage.SCIPY_MARKER)[2]
    assert documented.strip() == coverage.scipy_table().strip()


def test_special_functions_with_scipys_array_api_switched_on():
    script = """
import numpy as np, scipy.special as s, gradrules as gr
print(gr.gradient(lambda y: np.sum(s.xlogy(np.ones(2), y)))(0.5))
gr.scalar_rule(of=s.erf)(lambda y, x: 7.0)
print(gr.gradient(s.erf)(0.3))
"""
    env = os.environ | {"SCIPY_ARRAY_API": "1"}
    found = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert np.array(found.split(), float).tolist() == [4, 7]
