"""The package as its users get it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_importing_loads_no_optional_dependency():
    script = "import sys, gradrules; print({'scipy', 'pandas', 'jax', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("page", [p for p in PAGES if "```python" in p.read_text()], ids=str)
def test_the_code_in_the_docs_runs(page, tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    (tmp_path / "page.py").write_text(code)
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


TYPED = """
import gradrules as gr
from collections.abc import Callable

@gr.grad
def ruled(x: float, *, k: int = 1) -> tuple[float, Callable[[float], tuple[float]]]:
    return x, lambda g: (g,)

@gr.primitive
def solver(x: float) -> float:
    return x

@gr.grad_from_rule(of=solver)
def imported(x: gr.TrackedScalar[float]) -> None: ...

reveal_type(ruled)
reveal_type(imported)
reveal_type(gr.prepare(solver)(1.0))
"""


def test_the_decorators_keep_static_types(tmp_path):
    (tmp_path / "user.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--strict", "user.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert re.findall(r'Revealed type is "(.*)"', done.stdout.replace("builtins.", "")) == [
        "def (x: float, *, k: int =) -> float",
        "def (x: float) -> float",
        "float",
    ]
