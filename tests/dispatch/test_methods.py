"""A rule on `Class.method` serves `obj.method`. The rules say 3 where the truth is 2."""

import importlib
import pickle
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from packages import install

import gradrules as gr
from gradrules.dispatch import installed

SPRINGS = """
from dataclasses import dataclass

@dataclass
class Spring:
    k: float
    def energy(self, x, shift=0.0): return float(self.k) * float(x) ** 2 + shift
    def __call__(self, x): return float(self.k) * float(x) ** 2
    @classmethod
    def unit(cls, x): return cls.stiffness * float(x) ** 2
    @staticmethod
    def square(x): return 5 * float(x) ** 2
    stiffness = 5.0

class Inherits(Spring): pass

class Overrides(Spring):
    def energy(self, x): return float(x)

def energy_rule(f, self, x, shift):
    return f(self, x, shift), lambda g: (None, type(self)(g * x * x), 3 * g * self.k * x, g)

def call_rule(f, x):
    return f(x), lambda g: (type(f)(g * x * x), 3 * g * f.k * x)

def plain_rule(f, x):
    return f(x), lambda g: (None, 15 * g * x)

RULES = {Spring.energy: energy_rule, Spring.__call__: call_rule}
RULES |= {Spring.unit: plain_rule, Spring.square: plain_rule}
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(installed, "_known", {})
    monkeypatch.setattr(installed, "_scanned", (None, []))
    yield tmp_path
    for name in ("springs", "compiled_springs"):
        sys.modules.pop(name, None)


@pytest.fixture
def springs(site):
    install(site, "springs", {"springs": SPRINGS})
    return importlib.import_module("springs")


def asking(f, **options):
    @gr.grad_from_rule(of=f, **options)
    def stub(x: float, *rest): ...

    return stub


WAYS = {
    "primitive": lambda method, rules: gr.primitive(method),
    "stub": lambda method, rules: asking(method),
    "stub with a library": lambda method, rules: asking(method, library=rules),
    "overdub": lambda method, rules: gr.overdub(lambda x: method(x)),
    "overdub with a stub": lambda m, rules: asking(m, library=rules) and gr.overdub(lambda x: m(x)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["energy", "unit", "square", "__call__"])
@pytest.mark.parametrize("cls", ["Spring", "Inherits"])
def test_every_kind_of_method(springs, way, name, cls):
    f = WAYS[way](getattr(getattr(springs, cls)(5.0), name), springs.RULES)
    assert gr.value_and_gradient(f)(2.0) == (20, 30)
    assert gr.derivative(f, backend=gr.Forward())(2.0) == 30
    prepared = gr.prepare(gr.value_and_gradient(f), engine="numpy")
    assert [prepared(2.0), prepared(1.0)] == [(20, 30), (5, 15)]
    if name != "__call__":  # whose rule calls the plain instance
        assert gr.hessian(f)(2.0) == 15


@pytest.mark.parametrize("wrap", [gr.primitive, asking])
def test_the_instance_gets_its_tangent(springs, wrap):
    for method in (lambda spring: spring.energy, lambda spring: spring):
        found = gr.gradient(lambda spring, m=method: wrap(m(spring))(2.0))(springs.Spring(5.0))
        assert found == springs.Spring(4.0)


def test_keywords_and_pickling(springs):
    f = pickle.loads(pickle.dumps(gr.primitive(springs.Spring(5.0).energy)))
    assert gr.value_and_gradient(lambda x: f(x, shift=x))(2.0) == (22, 31)


def test_an_overriding_method_has_no_rule(springs):
    with pytest.raises(gr.NoRuleError, match=r"Overrides\.energy is a primitive with no rule"):
        gr.gradient(gr.primitive(springs.Overrides(5.0).energy))(2.0)


def test_what_is_declared_for_one_instance_is_its_own(springs):
    ruled, limited, other = (gr.primitive(springs.Spring(5.0).energy) for _ in range(3))
    gr.grad(of=ruled)(lambda x, shift: (ruled(x, shift), lambda g: (7 * g, g)))

    @gr.grad_from_rule(of=limited)
    def stub(x: np.ndarray): ...

    assert [gr.gradient(f)(2.0) for f in (ruled, other)] == [7, 30]
    with pytest.raises(gr.NoRuleError, match="fits this call"):
        gr.gradient(limited)(2.0)


def test_overdub_uses_the_rule_of_one_instance():
    class Line:
        def at(self, x):
            return 2 * x

    ruled, other = Line(), Line()
    gr.scalar_rule(of=gr.primitive(ruled.at))(lambda y, x: 3.0)
    assert gr.gradient(gr.overdub(lambda x: ruled.at(x) + 10 * other.at(x)))(1.0) == 23


def test_a_method_that_is_a_primitive_already():
    @dataclass
    class Line:
        @gr.grad
        def at(self, x):
            return 2 * x, lambda g: (None, 3 * g)

    assert gr.gradient(gr.primitive(Line().at))(1.0) == 3


def test_a_method_in_c():
    library, generator = gr.RuleLibrary("test"), np.random.default_rng(0)
    library.scalar_rule(type(generator).normal)(lambda y, self, loc, *rest: (None, 3.0, None, None))
    draw = asking(generator.normal, library=library)
    for f in (lambda x: draw(x, 0.0, None), gr.overdub(lambda x: generator.normal(x, 0.0, None))):
        assert gr.value_and_gradient(f)(2.0) == (2, 3)


COMPILED = """
# cython: binding=False
# distutils: extra_compile_args = -O0 -g0
cdef class Spring:
    def energy(self, double x): return x * x
    def __call__(self, double x): return x * x
    @classmethod
    def unit(cls, double x): return x * x
    @staticmethod
    def square(double x): return x * x

of_method = lambda f, self, x: (f(self, x), lambda g: (None, None, 3 * g * x))
of_function = lambda f, x: (f(x), lambda g: (None, 3 * g * x))
RULES = dict.fromkeys([Spring.energy, Spring.__call__], of_method)
RULES |= dict.fromkeys([Spring.unit, Spring.square], of_function)
"""


def test_every_kind_of_method_of_an_installed_class_in_c(site):
    pytest.importorskip("Cython")
    install(site, "compiled_springs", {})
    (site / "compiled_springs.pyx").write_text(COMPILED.lstrip())
    command = [sys.executable, "-m", "Cython.Build.Cythonize", "-i", "compiled_springs.pyx"]
    subprocess.run(command, cwd=site, check=True, capture_output=True)
    importlib.invalidate_caches()
    base = importlib.import_module("compiled_springs").Spring
    for way in ("overdub", "primitive", "stub"):
        for spring in (base(), type("Inherits", (base,), {})()):
            methods = spring.energy, spring.unit, spring.square, spring
            assert [gr.gradient(WAYS[way](method, None))(1.0) for method in methods] == [3] * 4
