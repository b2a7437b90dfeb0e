import pytest
from packages import BROKEN, OWN, PLUGIN, install, python

import gradrules as gr
from gradrules.__main__ import _main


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


@pytest.mark.parametrize("arguments", [[], ["rulez"], ["rules", "a", "b"]])
def test_a_bad_command_line_shows_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        _main(arguments)
    assert "usage: python -m gradrules" in capsys.readouterr().err
