import re
import sys

import pytest
from packages import BROKEN, OWN, PLUGIN, install, python

import gradrules as gr
from gradrules.__main__ import _main
from gradrules.dispatch import installed


@pytest.fixture
def site(tmp_path):
    for name, source in {"own": OWN, "plugin": PLUGIN, "broken": BROKEN}.items():
        install(tmp_path, name, {name: source})
    return tmp_path


def test_everything_is_listed_with_its_origin(site):
    done = python(site, "-m", "gradrules", "rules")
    assert done.returncode == 0
    assert (
        "own (own:RULES, from own 1.0)\n  own.f: <lambda>(x, k) (own.py:4) [reverse]" in done.stdout
    )
    assert "math.erf: erf_rule(x: float) (plugin.py:4) [reverse, needs grad_from" in done.stdout
    assert "\n  numpy.add(x1, x2)\n" in done.stdout.partition("Built-in rules")[2]
    assert done.stderr.count("no libfoo") == 1


def test_a_library_is_chosen_by_name(site):
    listed = python(site, "-m", "gradrules", "rules", "extras").stdout
    assert "erf_rule" in listed and "own:RULES" not in listed and "numpy" not in listed
    done = python(site, "-m", "gradrules", "rules", "broken")
    assert done.returncode == 1 and "broken:RULES" in done.stderr


@pytest.mark.parametrize(
    ("name", "line"),
    [
        *[(name, "numpy.sin(x)") for name in ("sin", "np.sin", "numpy.sin")],
        ("linalg.solve", "numpy.linalg.solve(a, b)"),
        ("scipy.special.erf", "scipy.special.erf(x)"),
        ("argmax", "numpy.argmax(a, axis, out) [no derivative]"),
    ],
)
def test_a_function_is_chosen_by_name(name, line, capsys):
    assert _main(["rules", name]) == 0
    assert capsys.readouterr().out.endswith(f"Built-in rules\n  {line}\n")


def test_the_default_library_is_listed(capsys):
    def listed_here(x):
        return x

    gr.default_library.frule(listed_here)(lambda f, x: (x, lambda df, dx: dx))
    assert _main(["rules", "listed_here"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("The default library\n") and "[forward" in out


def test_an_unknown_name_is_an_error_with_a_suggestion(capsys):
    assert _main(["rules", "logadexp"]) == 1
    assert "'logadexp'. Did you mean logaddexp" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments", [[], ["rulez"], ["rules", "a", "b"], ["check", "--order", "0"]]
)
def test_a_bad_command_line_shows_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        _main(arguments)
    assert "usage: python -m gradrules" in capsys.readouterr().err


CHECKED = """
import math, numpy as np, gradrules as gr

def square(x, k=1.0): return k * np.asarray(x, float) ** 2
def cube(x): return x**3
def shift(x, by): return x + 1
class Line:
    def at(self, x): return 2 * x

def square_rule(f, x, k): return f(x, k), lambda g: (None, 2 * k * g * x, np.sum(g * x * x))
square_rule.examples = [(1.5,), lambda f: f(np.ones(3), k=2.0)]
MAPPING = {square: square_rule}

RULES = gr.RuleLibrary("right")
RULES.scalar_rule(math.erf, examples=[(0.3,)])(lambda y, x: 2 * np.exp(-x * x) / np.sqrt(np.pi))
RULES.frule(cube, examples=[(2.0,)])(lambda f, x: (f(x), lambda _, t: 3 * x * x * t))
RULES.rrule(cube)(lambda f, x: (f(x), lambda g: (None, g)))
RULES.scalar_rule(Line.at, examples=[(Line(), 1.0)])(lambda y, self, x: (None, 2.0))

ROUGH = gr.RuleLibrary("rough")
ROUGH.scalar_rule(cube, examples=[(2.0,)])(lambda y, x: 3.0003 * x * x)

WRONG = gr.RuleLibrary("wrong")
WRONG.scalar_rule(np.sin, examples=[(0.0,), (1.0,)])(lambda y, x: 1.0)
WRONG.scalar_rule(np.exp, examples=[(1.0,)])(lambda y, x: y)
WRONG.scalar_rule(cube, examples=[lambda f: None, lambda f: f(1 / 0), (2,)])(lambda y, x: 0.0)
@WRONG.scalar_rule(shift, examples=[(1.0, 1)])
def general(y, x, by): return 1.0, None
@WRONG.scalar_rule(shift)
def narrow(y, x, by: int): return 1.0, None

def misdeclared(f, x): ...
misdeclared.examples = (1.0,)
MISDECLARED = {cube: misdeclared}

# A rule that is declared for the function itself must not be the one that is checked.
gr.scalar_rule(of=gr.primitive(square))(lambda y, x, k: (0.0, 0.0))
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capsys, numpy_rules_restored):
    install(tmp_path, "checked", {"checked": CHECKED}, "a = checked:RULES\nb = checked:MAPPING")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(installed, "_known", {})
    monkeypatch.setattr(installed, "_scanned", (None, []))
    yield lambda *arguments: (_main(["check", *arguments]), "".join(capsys.readouterr()))
    sys.modules.pop("checked", None)


def test_the_examples_of_all_installed_libraries_are_checked(check):
    status, out = check()
    assert status == 0 and out.endswith("\n4 passed, 0 failed, 1 without examples\n")
    assert "  passed: checked.square: square_rule(x, k) (checked.py:10) [reverse]\n" in out
    assert "  no examples: checked.cube: <lambda>(x) (checked.py:17) [reverse]\n" in out
    assert check("checked") == (0, out)
    assert [check("--strict", name)[0] for name in "ab"] == [1, 0]
    assert gr.gradient(gr.primitive(sys.modules["checked"].square))(1.0) == 0


def test_each_failure_is_shown_with_its_cause(check):
    status, out = check("checked:WRONG", "b")
    assert status == 1 and out.endswith("\n2 passed, 3 failed, 1 without examples\n")
    assert re.search(r"FAILED: numpy.sin.*\n    Example 2 of 2: .* wrong derivative in", out)
    causes = "1 of 3: it makes no call", "2 of 3: ZeroDivision", "Write 2.0 for 2", "another rule"
    assert all(cause in out for cause in causes)


def test_the_tolerance_can_be_set(check):
    assert [check("checked:ROUGH", *more)[0] for more in ([], ["--rtol", "1e-3"])] == [1, 0]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("c", "No installed library is named 'c' (installed: a, b)"),
        ("missing:RULES", "ModuleNotFoundError"),
        ("checked:cube", "is no RuleLibrary"),
        ("checked:MISDECLARED", "examples takes a list of calls"),
    ],
)
def test_what_cannot_be_checked_fails(check, name, words):
    status, out = check(name)
    assert status == 1 and words in out


def test_a_broken_library_fails_the_check(site):
    done = python(site, "-m", "gradrules", "check")
    assert done.returncode == 1 and "no libfoo" in done.stderr
    assert "0 passed, 0 failed, 3 without examples" in done.stdout
