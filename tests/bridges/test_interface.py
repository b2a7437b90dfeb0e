"""The bridges' public names and signatures, which are here because they need the frameworks."""

import pytest
from interface import check_module

FRAMEWORK = {"Backend": "", "export": "f", "rule_from": "fn"}
BRIDGES = {
    "autograd": FRAMEWORK,
    "jax": FRAMEWORK,
    "sympy": {"rule_from": "expr, *_"},
    "torch": FRAMEWORK,
}


@pytest.mark.parametrize("name", BRIDGES)
def test_a_bridge_has_these_names_and_signatures(name):
    check_module(f"gradrules.bridges.{name}", BRIDGES[name])
