"""The reference is complete and true. tests/test_package.py runs the manual's code."""

import math
import sys
from types import SimpleNamespace

import pytest
from manual import fragments, real_entries, shown_entries

import gradrules as gr
from gradrules.testing import check_rule


@pytest.mark.parametrize("module", ["", ".testing", ".passes", ".distributed"])
def test_the_reference_shows_each_public_name_with_its_signature(module):
    assert shown_entries(f"gradrules{module}") == real_entries(f"gradrules{module}")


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
