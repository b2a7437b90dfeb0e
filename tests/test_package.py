"""The package as its users get it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_importing_loads_no_optional_dependency():
    optional = "autograd cloudpickle dask distributed jax pandas scipy sympy torch tqdm".split()
    script = f"import sys, gradrules; print(set({optional}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("page", [p for p in PAGES if "```python" in p.read_text()], ids=str)
def test_the_code_in_the_docs_runs(page, tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    (tmp_path / "page.py").write_text(code)
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


TYPED = """
from collections.abc import Callable
from typing import Any, TypeVar, assert_type

import numpy as np
from numpy.typing import NDArray

import gradrules as gr
from gradrules.bridges import autograd, jax, torch

T = TypeVar("T")
Pulled = tuple[float, Callable[[float], tuple[float]]]
Pushed = tuple[float, Callable[[float], float]]
lib = gr.RuleLibrary("lib")

@gr.grad
def reverse(x: float, *, k: int = 1) -> Pulled: return x, lambda g: (g,)
@gr.grad(mode="forward")
def forward(x: float, *, k: int = 1) -> Pushed: return x, lambda t: t
@gr.grad(opaque=True)
def opaque(x: float, *, k: int = 1) -> Pulled: return x, lambda g: (g,)
@gr.primitive
def solver(x: float, *, k: int = 1) -> float: return x
@gr.nondifferentiable
def constant(x: float, *, k: int = 1) -> float: return x
@gr.scalar_rule(of=solver, opaque=True)
def partials(x: float, *, k: int = 1) -> float: return x
@gr.grad_from_rule
def imported(x: float, *, k: int = 1) -> float: return x
@gr.grad_from_rule(library=lib)
def from_library(x: float, *, k: int = 1) -> float: return x
@gr.grad_from_rule(rule=gr.finite_difference_rule(), opaque=True)
def from_rule(x: float, *, k: int = 1) -> float: return x
@gr.grad_from_rule(of=solver, library={})
def stub(x: gr.TrackedScalar[float]) -> None: ...
@gr.overdub
def overdubbed(x: float, *, k: int = 1) -> float: return x
@gr.checkpoint
def checkpointed(x: float, *, k: int = 1) -> float: return x
@gr.prepare
def prepared(x: float, *, k: int = 1) -> float: return x

@gr.grad(of=solver)
def reverse_rule(x: gr.Tracked) -> Pulled: return 1.0, lambda g: (g,)
@gr.grad(of=solver, mode="forward")
def forward_rule(x: gr.TrackedArray[np.float32]) -> Pushed: return 1.0, lambda t: t
@lib.rrule(solver)
def rrule(f: Any, x: float) -> Pulled: return x, lambda g: (g,)
@lib.frule(solver, opaque=True)
def frule(f: Any, x: float) -> Pushed: return x, lambda t: t
@gr.grad
def generic(x: T) -> tuple[T, Callable[[T], tuple[T]]]: return x, lambda g: (g,)

@gr.primitive
class Model:
    @gr.grad
    def method(self, x: float) -> Pulled: return x, lambda g: (g,)
    @classmethod
    @gr.primitive
    def of_class(cls, x: float) -> float: return x
    @staticmethod
    @gr.grad_from_rule
    def static(x: float) -> float: return x

@gr.grad_from_rule
def narrow(x: gr.TrackedArray[np.float64], s: gr.TrackedScalar[float], t: gr.Tracked) -> Any:
    return np.sum(np.sin(x[1:]) * s) @ t + x.shape[0]
@gr.grad
def narrow_rule(x: gr.Tracked) -> Pulled: return 1.0, lambda g: (g,)

narrow(np.ones(2), 1.0, np.float32(1))
narrow_rule(1.0)
isinstance(narrow_rule, (gr.Tracked, gr.TrackedArray))

def use(a: gr.TrackedArray[np.float32], t: gr.Tracked, x: NDArray[np.float32]) -> None:
    assert_type(reverse_rule(t), Pulled)
    assert_type(forward_rule(a), Pushed)
    assert_type(rrule(solver, 1.0), Pulled)
    assert_type(frule(solver, 1.0), Pushed)
    assert_type(generic(x), NDArray[np.float32])
    assert_type(gr.stop_gradient(x), NDArray[np.float32])
    assert_type(Model(), Model)
    assert_type(Model().method(1.0), float)
    assert_type(Model.of_class(1.0), float)
    assert_type(Model.static(1.0), float)
    gr.testing.check_rule(solver, 1.0)
    gr.gradeint  # type: ignore[attr-defined]
"""
ALIKE = """reverse forward opaque solver constant partials imported from_library from_rule stub
overdubbed checkpointed prepared""".split()
# Strict mode reports an ignore that is not needed, so the wrong call must be seen as wrong.
CALLS = """
assert_type({0}(1.0, k=2), float)
{0}(1.0, k="2")  # type: ignore[arg-type]
"""


OPERATORS = [
    *(f"gr.{prefix}{name}" for prefix in ("", "value_and_") for name in ("gradient", "jacobian")),
    *("gr.derivative", "gr.hessian", "jax.export", "torch.export", "autograd.export"),
]
OPERATOR_CALLS = """
{0}(solver)(1.0, k=2)
{0}(solver)(1.0, k="2")  # type: ignore[arg-type]
"""


@pytest.mark.parametrize(
    "checker",
    [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]],
    ids=lambda c: c[0],
)
def test_static_types_are_kept(checker, tmp_path):
    calls = [*map(CALLS.format, ALIKE), *map(OPERATOR_CALLS.format, OPERATORS)]
    (tmp_path / "user.py").write_text(TYPED + "".join(calls))
    (tmp_path / "pyrightconfig.json").write_text('{"reportUnnecessaryTypeIgnoreComment": true}')
    command = [sys.executable, "-m", *checker, "user.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
