"""Checks for your own rules, models and backends."""

from gradrules.testing.backends import check_backend
from gradrules.testing.gradients import check_gradient
from gradrules.testing.rules import check_rule

__all__ = ["check_backend", "check_gradient", "check_rule"]
