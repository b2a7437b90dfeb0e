"""Checks for your own backends."""

from gradrules.testing.backends import check_backend

__all__ = ["check_backend"]
