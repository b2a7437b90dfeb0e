"""Random generators: their states, and draws that a replay makes again."""

from __future__ import annotations

import copy
import random
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.core.containers import flatten
from gradrules.core.operands import dtype_of
from gradrules.core.values import Function
from gradrules.program.outside.comparing import same


def global_generators() -> dict[str, object]:
    """Those behind `np.random.normal` and `random.random`."""
    found = {"random": random.random.__self__}  # type: ignore[attr-defined]
    if (module := sys.modules.get("numpy.random")) is not None:
        found["np.random"] = module.mtrand._rand
    return found


def state_of(generator: Any) -> object:
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.state if hasattr(generator, "state") else generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    elif hasattr(generator, "random_raw"):
        generator.state = state
    elif state is not None and not hasattr(generator, "spawn_key"):
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def same_state(a: object, b: object) -> bool:
    return a == b if type(a) is tuple else all(map(same, flatten(a)[0], flatten(b)[0]))


class Draw(NamedTuple):
    """A call of a generator's method, whose result is an input unless it is None."""

    source: int  # among the generators that a replay finds
    method: Function
    args: Sequence[object]
    kwargs: dict[str, object]

    @staticmethod
    def of(source: int, method: Function, args: Sequence[object], kwargs: dict[str, Any]) -> Draw:
        return Draw(source, method, *copy.deepcopy((args, kwargs)))


def draw_again(draws: Sequence[Draw], generators: Sequence[object]) -> list[object]:
    results = [draw.method(generators[draw.source], *draw.args, **draw.kwargs) for draw in draws]
    return [x if type(x) is np.ndarray else dtype_of(x).type(x) for x in results if x is not None]
