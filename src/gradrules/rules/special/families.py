"""The rules of a distribution's cumulative function, its complement and all their inverses."""

import functools
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.tangents import Thunk
from gradrules.core.values import Function
from gradrules.rules.special.jets import slopes

Rules = dict[str, Function]  # by the names of ufuncs


def declare(rules: Rules, module: str = "scipy.special._ufuncs") -> None:
    for name, rule in rules.items():
        builtin.scalar_rule(builtin.optional(module, name), in_double=True)(rule)


def with_density(formula: Function, density: Function) -> Function:
    """The partials of a cumulative function whose last argument is the variable."""
    return lambda *args: (*slopes(formula, *args)[:-1], Thunk(lambda: density(*args)))


def family(partials: Function, arguments: str, cdf: str = "", sf: str = "", **others: str) -> Rules:
    """`partials` are those of the cumulative function, in its `arguments`.

    `cdf` and `sf` name the ufuncs with those arguments. Each of the `others` lists its own, where P
    is the probability and Q its complement. The argument that is missing is the one it solves for.
    """
    names = arguments.split()
    rules: Rules = dict.fromkeys(cdf.split(), lambda y, *args: partials(*args))
    rules |= dict.fromkeys(sf.split(), lambda y, *args: tuple(map(_negated, partials(*args))))
    for name, own in others.items():
        rules[name] = functools.partial(_inverse, partials, names, own.split())
    return rules


def searches(partials: Function, arguments: str, cdf: Function, **inverses: str) -> Rules:
    """Inverses that search. One that finds no solution returns a bound, and has no derivative."""

    def rule(own: list[str], y: Any, *args: Any) -> Any:
        given = dict(zip(own, args, strict=True))
        p, reached = given["P"], cdf(*[given.get(name, y) for name in arguments.split()])
        # Some of these searches stop at four digits.
        missed = (reached - p) ** 2 > (1e-3 * p * (1 - p) + 1e-15) ** 2
        if {"x", "t"}.isdisjoint(set(arguments.split()) - set(own)):  # it is not a quantile
            missed = missed | (p == 0) | (p == 1)
        return _inverse(partials, arguments.split(), own, np.where(missed, np.nan, y), *args)

    return {name: functools.partial(rule, own.split()) for name, own in inverses.items()}


def _forced(partial: Any) -> Any:
    return partial._compute() if type(partial) is Thunk else partial


def _negated(partial: Any) -> Any:
    return None if partial is None else Thunk(lambda: -_forced(partial))


def _inverse(partials: Function, names: list[str], own: list[str], y: Any, *args: Any) -> Any:
    """By the implicit function theorem."""
    given = dict(zip(own, args, strict=True))
    (unknown,) = set(names) - set(own)
    of = dict(zip(names, partials(*[given.get(name, y) for name in names]), strict=True))
    pivot = functools.cache(lambda: _forced(of[unknown]))
    probability = given["P" if "P" in own else "Q"]

    def partial(name: str) -> Any:
        if name in ("P", "Q"):
            return (1 if name == "P" else -1) / pivot()
        # An end of the support stays where it is, though the density there may be 0.
        is_end = (probability == 0) | (probability == 1) | ((y == 0) & np.isinf(pivot()))
        is_end = is_end & ~np.isnan(y)
        return np.where(is_end, 0, -_forced(of[name]) / np.where(is_end, 1, pivot()))

    return tuple(
        None if of.get(name, 1) is None else Thunk(functools.partial(partial, name)) for name in own
    )
