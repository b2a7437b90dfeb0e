import importlib
import math
import shutil
import subprocess
import sys
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from packages import BROKEN, OWN, PLUGIN, install, python

import gradrules as gr
from gradrules.dispatch import installed

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def site(tmp_path, monkeypatch):
    install(tmp_path, "own", {"own": OWN})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(installed, "_known", {})
    monkeypatch.setattr(installed, "_scanned", (None, []))
    yield tmp_path
    for name in ("own", "plugin", "broken", "two", "two_rules", "ns", "ns.a", "ns.b", "early"):
        sys.modules.pop(name, None)


def function(module="own", name="f"):
    return getattr(importlib.import_module(module), name)


def asking(f, **options):
    @gr.grad_from_rule(of=f, **options)
    def stub(x: float): ...

    return stub


def test_a_packages_own_rule_needs_no_declaration(site):
    f = gr.primitive(function())
    assert gr.gradient(f)(1.0) == gr.derivative(f)(1.0) == 3
    assert gr.hessian(lambda x: f(x, k=4) ** 2)(1.0) == 18


def test_overdub_finds_the_installed_rule_of_a_primitive(site):
    assert gr.gradient(gr.overdub(gr.primitive(function())))(1.0) == 3


def test_a_library_can_load_while_a_function_is_prepared(site, engine):
    rules = "import gradrules as gr, two\nK = gr.primitive(abs)(-3.0)\n"
    rules += "RULES = {two.f: lambda f, x, k: (f(x, k), lambda g: (None, K * g, None))}"
    install(site, "two", {"two": OWN, "two_rules": rules}, "two = two_rules:RULES")
    prepared = gr.prepare(gr.value_and_gradient(gr.primitive(function("two"))), engine=engine)
    assert [prepared(1.0), prepared(2.0)] == [(2, 3), (4, 3)]
    assert type(function("two_rules", "K")) is float


def test_another_packages_rule_must_be_asked_for(site):
    rules = "import own\nRULES = {own.bare: lambda f, x: (f(x), lambda g: (None, 5 * g))}"
    install(site, "plugin", {"plugin": rules})
    with pytest.raises(gr.NoRuleError, match=r"plugin .* ask with @gr.grad_from_rule\(of=bare\)"):
        gr.gradient(gr.primitive(function(name="bare")))(1.0)
    assert gr.gradient(asking(function(name="bare")))(1.0) == 5


def test_two_candidates_tie_until_the_default_library_has_a_rule(site):
    install(site, "plugin", {"plugin": PLUGIN})
    assert gr.gradient(gr.primitive(function()))(1.0) == 3
    f = asking(function())
    with pytest.raises(gr.AmbiguousRuleError, match=r"(?s)own:RULES.*plugin:RULES.*library="):
        gr.gradient(f)(1.0)
    gr.default_library.rrule(f)(lambda f, x, k: (f(x, k), lambda g: (None, 9 * g, None)))
    assert gr.gradient(f)(1.0) == 9


def test_declarations_come_before_the_packages_rule(site):
    f = gr.primitive(function())
    assert gr.gradient(f)(1.0) == 3
    gr.grad(of=f)(lambda x, k: (f(x, k), lambda g: (4 * g, None)))
    assert gr.gradient(f)(1.0) == 4


def test_a_stub_limits_the_calls_that_get_the_rule(site):
    with pytest.raises(gr.NoRuleError, match="x: float"):
        gr.jacobian(asking(function()))(np.ones(2))


@pytest.mark.parametrize(
    "source", [BROKEN, "RULES = 3", "RULES = {abs: 3}", "", "raise SystemExit"]
)
def test_a_broken_library_is_named_once_and_breaks_no_other(site, source):
    install(site, "broken", {"broken": source})
    with pytest.warns(RuntimeWarning, match="broken:RULES") as caught:
        assert gr.gradient(asking(function()))(1.0) == 3
        for missing in (gr.primitive(lambda x: x), asking(function(name="bare"))):
            with pytest.raises(gr.NoRuleError, match=r"broken:RULES.*failed to load"):
                gr.gradient(missing)(1.0)
    assert len(caught) == 1


def test_threads_share_one_load(site):
    install(site, "broken", {"broken": "import time; time.sleep(0.02); RULES = 3"})
    f = asking(function())
    with pytest.warns(RuntimeWarning) as caught, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(gr.gradient(f), [1.0] * 16)) == [3] * 16
    assert len(caught) == 1


def test_asking_loads_only_the_owner_and_registers_nothing(site):
    install(site, "broken", {"broken": BROKEN})
    assert installed.undeclared(function()).entry.name == "own"
    assert installed.undeclared(function(name="bare")) is installed.undeclared(math.erf) is None
    assert vars(function(name="bare")) == {}


def test_sharing_a_namespace_is_not_owning(site):
    install(site, "a", {"ns.a": OWN}, "a = ns.a:RULES")
    install(site, "b", {"ns.b": "from ns.a import RULES as R; RULES = dict(R)"}, "b = ns.b:RULES")
    assert installed.undeclared(function("ns.a")).entry.name == "a"


def test_a_package_may_differentiate_before_its_rules_exist(site):
    early = "import gradrules as gr, own\n@gr.grad_from_rule(of=own.f)\ndef s(x): ...\n"
    install(site, "early", {"early": early + "gr.gradient(s)(1.0)\n" + OWN})
    assert gr.gradient(gr.primitive(function("early")))(1.0) == 3


def test_nothing_loads_before_it_is_needed(site):
    code = "import sys, numpy, gradrules as gr; gr.gradient(numpy.sin)(1.0)"
    assert python(site, "-c", f"{code}; print('own' in sys.modules)").stdout == "False\n"


USE_THE_EXAMPLE = """
import sys, numpy as np, orbits, orbits.rules
assert "gradrules" not in sys.modules and orbits.__file__.startswith(sys.prefix)
import gradrules as gr

kepler = gr.primitive(orbits.kepler)
E, e = np.linspace(-7, 7, 9), 0.6
M, slope = E - e * np.sin(E), 1 / (1 - e * np.cos(E))
total = gr.value_and_gradient(lambda M, e: np.sum(kepler(M, e)), (0, 1))
for run in (total, gr.prepare(total, engine="numpy")):
    np.testing.assert_allclose(run(M, e)[1][0], slope)
    np.testing.assert_allclose(run(M[:3], e)[1][1], np.sum((slope * np.sin(E))[:3]))
np.testing.assert_allclose(kepler(M, e), E, atol=1e-14)
np.testing.assert_allclose(gr.derivative(kepler)(M[1], e), slope[1])
np.testing.assert_allclose(gr.hessian(kepler)(M[1], e), -e * np.sin(E[1]) * slope[1] ** 3)
"""


def test_the_example_builds_installs_and_differentiates(tmp_path):
    # A copy, since building leaves files beside the source.
    source = shutil.copytree(Path(__file__).parents[2] / "examples/orbits", tmp_path / "source")
    home = tmp_path / "env"
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    ours = sysconfig.get_path("purelib")
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({ours!r})\n")

    def run(*arguments):
        command = [home / "bin/python", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-index", source)
    run("-c", USE_THE_EXAMPLE)
    assert "orbits.kepler: kepler_rule(M, e)" in run("-m", "gradrules", "rules", "orbits")
    assert "1 passed, 0 failed" in run("-m", "gradrules", "check", "--strict", "orbits")
