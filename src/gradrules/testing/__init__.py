"""Checks for your own rules, models and backends."""

from gradrules.testing.backends import check_backend
from gradrules.testing.checker import check_rule
from gradrules.testing.gradients import check_gradient

__all__ = ["check_backend", "check_gradient", "check_rule"]
