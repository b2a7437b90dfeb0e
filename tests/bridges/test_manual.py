"""The parts of the manual that need the frameworks."""

import math

import pytest
from manual import fragments, real_entries, shown_entries


@pytest.mark.parametrize("bridge", ["jax", "torch", "autograd", "sympy"])
def test_the_reference_shows_each_public_name_with_its_signature(bridge):
    module = f"gradrules.bridges.{bridge}"
    assert shown_entries(module) == real_entries(module)


IMPORTS = """
import functools, autograd.extend, jax, torch
import autograd.numpy as anp, jax.numpy as jnp, numpy as np
"""
SLOPES = [
    "jax.grad(softplus)(0.5, 2)",
    "torch.autograd.grad(Softplus.apply(x := torch.tensor(0.5, requires_grad=True), 2), x)[0]",
    "autograd.grad(softplus)(0.5, 2)",
]


@pytest.mark.parametrize("position", range(len(SLOPES)), ids=["jax", "torch", "autograd"])
def test_the_rules_shown_for_other_frameworks_are_right(position):
    names = {}
    exec(IMPORTS + fragments("rule-authors.md")[position], names)
    assert float(eval(SLOPES[position], names)) == pytest.approx(2 / (1 + math.exp(-0.5)))
