"""How strict `check_rule` is."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

from gradrules.errors import ArgumentError


def tolerance(eps: float) -> float:
    """The relative error that a right derivative may have."""
    return 1e-6 if eps < 1e-10 else 1e-3 if eps < 1e-5 else 5e-2


@dataclass(frozen=True)
class Settings:
    rtol: float | None = None  # None suits it to the dtypes
    atol: float = 0.0
    order: int | None = None  # None is the second if the rule has it

    def __post_init__(self) -> None:
        for name, value in {"rtol": self.rtol, "atol": self.atol}.items():
            if value is not None and not (_is(numbers.Real, value) and 0 <= value < math.inf):
                raise ArgumentError(f"{name} must be a finite number, at least 0, not {value!r}.")
        if self.order is not None and not (_is(numbers.Integral, self.order) and self.order >= 1):
            raise ArgumentError(
                f"order is the highest derivative to check, such as 1 or 2, not {self.order!r}."
            )

    def for_differences(self, eps: float) -> float:
        """The relative error allowed against finite differences."""
        return tolerance(eps) if self.rtol is None else self.rtol

    def for_agreement(self, eps: float, share: float = 1.0) -> float:
        """That between two results of the rule's own. Rounding sets a floor to it."""
        return max(share * tolerance(eps), self.rtol or 0.0)


def _is(kind: type, value: object) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
