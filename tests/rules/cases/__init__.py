"""The table of calls that `test_table.py` checks. Each module here has a list named CASES."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Values:
    """An argument to differentiate: distinct values in a range, in a shape."""

    shape: tuple
    low: float = -1.5
    high: float = 1.5
    real: bool = False  # it stays real when the case is run with complex arguments

    def draw(self, rng, is_complex):
        # Spread out, so that a finite difference never crosses a tie.
        size = int(np.prod(self.shape))
        grid = (rng.permutation(size) + rng.uniform(0.25, 0.75, size)) / max(size, 1)
        values = (self.low + (self.high - self.low) * grid).reshape(self.shape)
        if is_complex and not self.real:
            values = values + 1j * rng.uniform(0.2, 0.8, self.shape)
        return values[()]


def values(*shape, low=-1.5, high=1.5, real=False):
    return Values(shape, low, high, real)


def positive(*shape, real=False):
    return Values(shape, 0.5, 2.0, real)


@dataclass(frozen=True)
class Case:
    covers: tuple  # the functions whose rules it tests
    f: Callable
    arguments: tuple
    complex: bool  # whether NumPy takes complex arguments here
    single: bool  # whether NumPy takes float32 here


def case(covers, f, *arguments, complex=True, single=True):
    """`f(*arguments)` returns any container of arrays. None as `f` calls `covers` itself."""
    covers = covers if isinstance(covers, tuple) else (covers,)
    return Case(covers, f or covers[0], arguments, complex, single)
