"""Noticing comparisons that the least move of the inputs would flip."""

from collections.abc import Sequence
from typing import Any

from gradrules.core.levels import Trace
from gradrules.core.values import Array


class Watchful(Trace):
    def watch(self, inputs: Sequence[Array], nodes: Sequence[Any]) -> None:
        """Look for ties from now on, as these inputs move."""

    def settle(self, outputs: Sequence[Any]) -> None:
        """Tell of the ties that were found, once the function has returned."""
