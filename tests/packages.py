"""Small distributions with rule libraries, and a fresh interpreter that sees them."""

import os
import subprocess
import sys

OWN = """
def f(x, k=2): return k * x
def bare(x): return x
RULES = {f: lambda f, x, k: (f(x, k), lambda g: (None, 3 * g, None))}
"""
PLUGIN = """
import math, gradrules as gr, own
RULES = gr.RuleLibrary("extras")
@RULES.rrule(math.erf)
def erf_rule(f, x: float): return f(x), lambda g: (None, 5 * g)
RULES.rrule(own.f)(lambda f, x, k: (f(x, k), lambda g: (None, 7 * g, None)))
"""
BROKEN = "raise ImportError('no libfoo')"


def install(directory, name, modules, entries=None):
    info = directory / f"{name}-1.0.dist-info"
    info.mkdir()
    files = {module.replace(".", "/") + ".py": source for module, source in modules.items()}
    for path, source in files.items():
        (directory / path).parent.mkdir(exist_ok=True)
        (directory / path).write_text(source)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "RECORD").write_text("".join(f"{path},,\n" for path in files))
    entries = entries or f"{name} = {name}:RULES"
    (info / "entry_points.txt").write_text(f"[gradrules.libraries]\n{entries}\n")


def python(directory, *arguments):
    path = os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)
