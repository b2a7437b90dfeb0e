"""Taking users' rules for NumPy's own functions to another process.

A primitive pickles with its rules, but nothing in a pickled function refers to a rule for `np.sin`.
Without it, the other process would quietly use the built-in one.
"""

from __future__ import annotations

import functools
import importlib
import os
import pickle
from typing import Any

from gradrules.core.operation import registered
from gradrules.dispatch.library import add_rule, default_library, rules_for
from gradrules.dispatch.lookup import RuleSet

_IMPORT_TOKEN = os.urandom(16)


def _this_process() -> tuple[bytes, int]:
    return _IMPORT_TOKEN, os.getpid()


class NumpyRules:
    """Pickles as the rules now in force, which unpickling declares."""

    def __reduce__(self) -> tuple[Any, ...]:
        rules = [
            (op, op.rules.rules, list(rules_for(op, None)))
            for op in registered()
            if op.is_numpy and isinstance(op.rules, RuleSet) and op.rules.rules
        ]
        if not rules:
            return NumpyRules, ()
        try:  # most of these rules are unrelated to the function, so a local one must not stop it
            dumps = importlib.import_module("cloudpickle").dumps
        except ImportError:
            dumps = pickle.dumps
        return _declared, (dumps(rules), _this_process())


@functools.lru_cache(maxsize=1)  # declaring the same again would make prepared functions retrace
def _declared(pickled: bytes, origin: tuple[bytes, int]) -> NumpyRules:
    if origin != _this_process():
        for op, own, defaults in pickle.loads(pickled):
            for rule in own:
                RuleSet.of(op).add(rule)
            for rule in defaults:
                add_rule(default_library, op, rule)
    return NumpyRules()
