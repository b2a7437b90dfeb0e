"""The reference is complete and true. tests/test_package.py runs the manual's code."""

import ast
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from manual import DOCS, fragments, real_entries, shown_entries

import gradrules as gr
from gradrules.testing import check_rule


@pytest.mark.parametrize("module", ["", ".testing", ".passes", ".distributed"])
def test_the_reference_shows_each_public_name_with_its_signature(module):
    assert shown_entries(f"gradrules{module}") == real_entries(f"gradrules{module}")


def test_the_messages_in_troubleshooting_are_those_of_the_source():
    texts = [
        node.value
        for path in Path(gr.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    page = (DOCS / "troubleshooting.md").read_text()
    cells = "".join(re.findall(r"^\| (`.+?`) \|", page, re.MULTILINE))
    quoted = re.findall(r"`(.+?)`", cells)
    assert quoted
    assert [words for words in quoted if not any(words in text for text in texts)] == []


def test_the_rule_shown_to_package_authors_is_right(monkeypatch):
    def kepler(M, e):
        E = M
        for _ in range(60):
            E = M + e * math.sin(E)
        return E

    monkeypatch.setitem(sys.modules, "orbits", SimpleNamespace(kepler=kepler))
    names = {}
    exec(fragments("package-authors.md")[0], names)

    @gr.grad_from_rule(of=kepler, library=names["RULES"])
    def ruled(M, e): ...

    check_rule(ruled, 1.0, 0.3)


def test_the_guide_to_compiled_code_builds_and_runs(tmp_path):
    page = "compiled-code.md"
    for source in fragments(page, "c") + fragments(page, "cython"):
        name = source.split()[1]  # from the comment in its first line
        (tmp_path / name).write_text(source)
    (tmp_path / "page.py").write_text("\n".join(fragments(page)))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["sh", "-ec", "".join(fragments(page, "sh")) + "python -W error::UserWarning page.py"],
        cwd=tmp_path,
        env={**os.environ, "PATH": path, "CFLAGS": "-O0 -g0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (shown,) = fragments(page, "text")
    assert " ".join(shown.split()) in " ".join(done.stdout.split())
