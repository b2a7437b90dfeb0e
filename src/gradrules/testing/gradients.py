"""`check_gradient`: checking a whole model, and finding the rule at fault."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.core.telling import gathering
from gradrules.errors import ArgumentError, TangentError, describe, name_of
from gradrules.operators.api import vjp
from gradrules.operators.arguments import Leaves, as_input
from gradrules.testing.compare import Comparison
from gradrules.testing.probe import Probe, Reached
from gradrules.testing.rules import RuleCheck
from gradrules.testing.settings import Settings

_MAX_CALLS = 200  # of one rule at one line


def check_gradient(f: Callable[..., Any], /, *args: object) -> None:
    """Raise an AssertionError unless the gradient of `f` in `args[0]` matches finite differences.

    The error names the rule at fault. A `DerivativeWarning` is a failure too. Further arguments are
    checked as well, where they are floats that `f` can be differentiated in.
    """
    __tracebackhide__ = True
    if not callable(f) or not args:
        raise ArgumentError("check_gradient takes a function and its arguments: (f, x, ...).")
    probe = Probe(f, (as_input(args[0], "the first argument"), *args[1:]), {})
    start = len(probe.flat[0][0])
    first = range(start, start + len(probe.flat[1][0]))
    with np.errstate(all="ignore"):
        for leaf, place in enumerate(probe.places):
            if place >= start:
                _check_leaf(probe, leaf, required=place in first)


def _check_leaf(probe: Probe, leaf: int, required: bool) -> None:
    log: list[Reached] = []
    x, name = probe.point[leaf], probe.names[leaf]
    try:
        with gathering() as notices:
            value, pullback = vjp(probe.of([leaf], log), [x])
            outputs = Leaves.of(value)
            pullback(outputs.like(outputs.values))
    except TangentError as error:
        raise AssertionError(f"the gradient of {name_of(probe.f)} fails: {error}") from error
    except Exception:
        if required:
            raise
        return  # data, which the function may treat in any way
    if notices:
        if not required:
            return  # data, such as labels that are compared with `==`
        causes = "\n".join(dict.fromkeys(notice.message for notice in notices))
        raise AssertionError(f"the gradient of {name_of(probe.f)} in {name} is in doubt:\n{causes}")
    truth = Comparison(lambda x: probe({leaf: x}), x, name, Settings())
    if truth.unknown:
        if required:
            raise AssertionError(
                f"{name_of(probe.f)} is not finite on both sides of this {name}, so its gradient "
                "cannot be checked here."
            )
    elif fault := truth.fault(lambda g: pullback(outputs.like(g))[0][0]):
        raise AssertionError(
            f"the gradient of {name_of(probe.f)} in {name} is wrong. {fault}\n{_culprit(log)}"
        )


def _culprit(log: list[Reached]) -> str:
    sites: dict[Any, list[Reached]] = {}
    for call in log:
        sites.setdefault((call.body.rule, call.body.line), []).append(call)
    found = []
    for (_, line), calls in sites.items():
        spaced = np.linspace(0, len(calls) - 1, min(len(calls), _MAX_CALLS)).astype(int)
        if fault := next(filter(None, (_fault(calls[i]) for i in spaced)), None):
            found.append(f"At fault, called at {line}: {fault}")
    if found:
        return "\n".join(found)
    rules = ", ".join(dict.fromkeys(describe(rule.function) for rule, _ in sites))
    return (
        (f"No rule is at fault (checked {rules})." if rules else "It uses no rule of yours.")
        + " Look for stop_gradient or a nondifferentiable function on the way to the result, a "
        "kink at this point (abs, maximum, a branch), or randomness or state in the function."
    )


def _fault(call: Reached) -> str | None:
    probe = Probe(call.callee, call.args, call.kwargs, call.function)
    probe.written = probe.find_writes()
    check = RuleCheck(probe, Settings())
    try:
        check.one_subset(tuple(i for i, place in enumerate(probe.places) if call.tracked[place]))
    except AssertionError as error:
        return str(error)
    return None
