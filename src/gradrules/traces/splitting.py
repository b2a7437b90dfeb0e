"""What a rule that meets tied eigenvalues under two derivatives shares with the running operator.

Tied values w_i have no second derivatives. Their mean has, and so has q = sum((w_i - mean)**2).
To second order, a function that is symmetric in them is f(mean) + beta q / 2, where beta is its
curvature as they split. So the rule gives each value the derivatives of the mean. The operator
then finds the other term, by running the function again with the tie split by some `Amounts`.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gradrules.core.levels import Trace
from gradrules.core.values import Operand


class Amounts(NamedTuple):
    """How far to split each tie, in directions that keep its mean. All are zero, but tracked."""

    unit: Operand = 0.0  # along a unit vector u
    spread: Operand = 0.0  # along u q / 2
    first: Operand = 0.0  # along an irregular vector a
    second: Operand = 0.0  # along another, b
    overlap: Operand = 0.0  # along u (a . b)


class Splitting:
    """One run of a function whose argument is on `trace`. The first has no `amounts`."""

    def __init__(self, trace: Trace | None, amounts: Amounts | None) -> None:
        self.trace, self.amounts = trace, amounts
        self.place: str | None = None  # of a tie, once one is met
        self.numbers_used = 0  # for irregular vectors, which must differ between ties


class _Running(threading.local):
    splitting: Splitting | None = None


running = _Running()


@contextmanager
def splitting_ties(trace: Trace | None, amounts: Amounts | None = None) -> Iterator[Splitting]:
    outer, running.splitting = running.splitting, (inner := Splitting(trace, amounts))
    try:
        yield inner
    finally:
        running.splitting = outer
