"""What rewritten code calls at a loop or a branch, which it runs itself unless it is captured."""

from __future__ import annotations

import ast
import functools
import threading
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from gradrules.arrays.methods import as_python
from gradrules.callstack import PACKAGE, Site, package_of, user_site
from gradrules.core.levels import Box, concrete, decide, recording_trace, this_thread
from gradrules.core.operands import dtype_of
from gradrules.core.reachable import MISSING
from gradrules.overdubbing.capture import batches, grids, packing  # noqa: F401
from gradrules.overdubbing.capture.builtins import truth
from gradrules.overdubbing.capture.frames import Frame, FunctionText
from gradrules.overdubbing.capture.leaving import Outputs
from gradrules.overdubbing.capture.rows import HasRoom, TooNarrow
from gradrules.overdubbing.capture.state import Capture, Either, Plan, Replan
from gradrules.overdubbing.capture.statements import Statements
from gradrules.overdubbing.capture.turns import SHORT, Short
from gradrules.overdubbing.promotion import twin_or_self
from gradrules.overdubbing.reading import readers
from gradrules.overdubbing.sites import Construct, contains, sites
from gradrules.overdubbing.syntax import in_runtime, runtime
from gradrules.program.doubts import BY_WIDTH, cast_doubt, doubt_about
from gradrules.program.outside.tracing import Outside
from gradrules.program.region import Origin, Unroll
from gradrules.program.regions.applying import apply_region
from gradrules.program.regions.tracer import RegionTracer, Uncapturable
from gradrules.program.tracer import Tracer
from gradrules.tracked import TrackedArray, TrackedScalar

Start = Callable[[Statements], Any]  # interprets a site's node
_LONGEST_LIST = 1 << 20  # items. One with more room is not widened for a later construct.
_LARGEST_GUESS = 1 << 23  # elements. One that outgrows more room is taken never to end.
_DEFERRED = (range, zip, enumerate, reversed)
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.Call)


class _Outcome(threading.local):
    """That of this thread's last capture, which the rewritten code asks for at once."""

    is_captured = has_returned = False
    value: object = None


_outcome = _Outcome()


@in_runtime
def was_captured() -> bool:
    found, _outcome.is_captured = _outcome.is_captured, False
    return found


@in_runtime
def has_returned() -> bool:
    return _outcome.has_returned


@in_runtime
def outcome() -> object:
    value, _outcome.value = _outcome.value, None
    return value


def _outside() -> Outside | None:
    """That of the `prepare` which this thread is in, if it may capture now."""
    tracer = recording_trace()
    outside = tracer.outside if type(tracer) is Tracer else None
    return outside if isinstance(outside, Outside) and outside.ledger.is_open else None


def _varying(value: Any) -> Any:
    """The truth of a value, if a replay may find the other. Otherwise None."""
    if type(value) is not TrackedScalar and (
        type(value := twin_or_self(value)) is not TrackedArray or value.size != 1
    ):
        return None
    inner: Box = value
    while isinstance(inner._value, Box):
        inner = inner._value
    if (outside := _outside()) is None or inner._trace is not outside.tracer:
        return None
    if outside.tracer.has_decided(inner) or value._trace.closed is not None:
        return None
    value = value if type(value) is TrackedScalar else np.reshape(value, ())[()]
    return value if dtype_of(value).kind == "b" else value != 0


@in_runtime
def branching(value: Any, key: str, names: FunctionType | None) -> Any:
    """The test of an `if`. It is false if the statement or the expression has been captured."""
    if names is None or (holds := _varying(value)) is None:
        return value if type(value) is bool else runtime.tested(value)

    def start(interpreter: Statements) -> Any:
        node = sites[key].node
        method = interpreter._If if isinstance(node, ast.If) else interpreter._IfExp
        return method(node, truth(interpreter, holds))

    _outcome.is_captured = _captured(key, names, start)
    return False if _outcome.is_captured else holds


class _Ended(NamedTuple):
    """In place of an operand of `and` or `or`: it ends the whole, which has this value."""

    value: object
    holds: bool

    def __bool__(self) -> bool:
        return self.holds


@in_runtime
def operand(value: Any, key: str, names: FunctionType | None, at: int) -> Any:
    if names is not None and _varying(value) is not None and (site := sites.get(key)):
        node = site.node
        if _captured(key, names, lambda i: i.junction(node, at, value, i.visit)):
            return _Ended(outcome(), isinstance(node.op, ast.Or))
    return value if type(value) is bool else runtime.tested(value)


@in_runtime
def junction(value: Any) -> Any:
    return value.value if type(value) is _Ended else value


@in_runtime
def negation(value: Any) -> Any:
    if not readers or (holds := _varying(value)) is None:
        return not runtime.tested(value)
    return holds._trace.as_python_number(np.logical_not(holds))


@in_runtime
def extreme(f: Any, args: Sequence[Any]) -> Any:
    """`min` or `max` of numbers, with no guard."""
    kinds, outside = set(map(_number_type, args)), _outside()
    if TrackedScalar not in map(type, args) or not kinds <= {int, float, np.float64} or not outside:
        return f(args)
    origin = outside.ledger.origin(f"{user_site()} extreme", "branch", user_site())
    if origin.key in outside.ledger.banned:
        return f(args)
    others = kinds | {doubt.narrow for doubt in map(doubt_about, args) if doubt}
    others.discard(np.float64 if np.float64 in kinds else float)
    best = args[0]
    for other in args[1:]:
        wins = other > best if f is max else other < best
        if kinds == {int} or _varying(wins) is None:
            best = other if wins else best
        else:
            best = np.where(wins, other, best)[()]
            best = best if np.float64 in kinds else as_python(best)
            cast_doubt(best, next((kind for kind in BY_WIDTH if kind in others), None), origin)
    return best


def _number_type(value: object) -> type:
    return float if getattr(value, "_is_python", False) else type(concrete(value))


class _Deferred(NamedTuple):
    """A call such as `zip(a, b)` that a loop runs over. Its result would hide its arguments."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def made(self, call: Callable[..., Any]) -> Any:
        args = [arg.made(call) if type(arg) is _Deferred else arg for arg in self.args]
        return call(self.function, args, self.kwargs)

    def at_once(self) -> Any:
        return self.made(lambda f, args, kwargs: runtime.resolve(f)(*args, **kwargs))


@in_runtime
def deferring(f: Any) -> Any:
    """`resolve`, for a call whose result is only run over."""
    if readers and any(f is each for each in _DEFERRED):
        return lambda *args, **kwargs: _Deferred(f, args, kwargs)
    resolved = runtime.resolve(f)
    if not readers:
        return resolved
    return lambda *args, **kwargs: resolved(
        *[x.at_once() if type(x) is _Deferred else x for x in args], **kwargs
    )


def _most_items(items: Any) -> float:
    if type(items) is _Deferred:
        if items.function is range:
            return len(range(*items.args)) if {int}.issuperset(map(type, items.args)) else np.inf
        return min(
            map(_most_items, items.args[: 1 if items.function is enumerate else None]), default=0
        )
    is_sized = type(items) in (range, list, tuple, dict, str)
    return (
        len(items)
        if is_sized or (type(items) in (np.ndarray, TrackedArray) and items.ndim)
        else np.inf
    )


@in_runtime
def looping(items: Any, key: str, names: FunctionType | None) -> Any:
    """What a `for` runs over. It is empty if the statement has been captured."""
    if (
        names is not None
        and (site := sites.get(key))
        and (_most_items(items) > SHORT or _jumps(site))
    ):

        def start(interpreter: Statements) -> None:
            given = items.made(interpreter.call) if type(items) is _Deferred else items
            interpreter.capture.is_at_start = False
            interpreter._For(site.node, given)

        if _captured(key, names, start):
            _outcome.is_captured = True
            return ()
    return runtime.iterable(items.at_once() if type(items) is _Deferred else items)


@functools.lru_cache(maxsize=1024)
def _jumps(site: Construct) -> bool:
    return contains(site.node.body, (ast.Break, ast.Continue)) or contains(site.node, ast.Return)


@in_runtime
def captures(key: str, names: FunctionType) -> bool:
    """For a `while`, a comprehension or a chain of comparisons, none of which has begun."""
    return _captured(key, names, lambda interpreter: interpreter.visit(sites[key].node))


def _captured(key: str, names: FunctionType, start: Start) -> bool:
    """Try a site, and tell the ledger why if it fails. `names` closes over its variables."""
    site, outside = sites.get(key), _outside()
    if site is None or outside is None:
        return False
    ledger = outside.ledger
    line = Site(names.__code__.co_filename, site.node.lineno, names.__globals__)
    if package_of(names) == PACKAGE:  # the loop of a vmap, which is another one at each call
        line = user_site()
        key = f"{line} {key}"
    origin = ledger.origin(key, "loop" if isinstance(site.node, _LOOPS) else "branch", line)
    if not ledger.may_try(origin, outside.tracer):
        return False
    for with_rest in (False,) if site.rest is None else (True, False):
        attempt = functools.partial(_capture, outside, origin, site, names, start, with_rest)
        try:
            _replanning(attempt, plan := Plan())
        except Short:
            ledger.pass_over(origin)
            return False
        except Uncapturable as error:
            reason = error.reason if error.line == str(line) else f"at {error.line} {error.reason}"
            if not plan.has_reached_rest:  # so it would fail without that too
                break
        except Unroll as error:
            if error.restarts or error.origin.key != key:
                raise
            if error.error is not None and error.is_dear:
                outside.tracer.plain_error = error.error
                raise error.error from None
            reason = error.reason
            break
        else:
            return True
    ledger.decline(origin, reason, any(trace.fingerprints for trace in this_thread.traces))
    return False


def _replanning(capture: Callable[[Plan], None], plan: Plan) -> None:
    """Capture again for as long as each try adds to the plan."""
    while True:
        try:
            return capture(plan)
        except Replan:
            continue
        except Unroll as error:  # the region has run, and a guessed room may have been too small
            if type(guard := error.guard_kind) is not HasRoom or guard.key is None:
                raise
            if guard.room * max(guard.key.row_size, 1) > _LARGEST_GUESS:
                raise
            plan.rooms[guard.key] = 8 * guard.room
        except TooNarrow as narrow:  # the construct that made the table has ended
            table = narrow.table
            if table.key is None or narrow.room <= table.room or table.room > _LONGEST_LIST:
                raise
            plan.rooms[table.key] = 2 * narrow.room


def _capture(
    outside: Outside,
    origin: Origin,
    site: Construct,
    names: FunctionType,
    start: Start,
    with_rest: bool,
    plan: Plan,
) -> None:
    """One try: interpret the site, run its region, and only then change the real objects."""
    is_differentiated = any(t.differentiates and t.closed is None for t in this_thread.traces)
    with RegionTracer(outside.tracer, is_differentiated) as tracer, np.errstate(all="ignore"):
        grids.lay_out(capture := Capture(tracer, outside, origin, plan))
        cells = dict(zip(names.__code__.co_freevars, names.__closure__ or (), strict=True))
        own = {name: cells.pop(name) for name in site.own & cells.keys()}
        name = getattr(site.function, "name", "<lambda>")
        text = FunctionText(names.__code__.co_filename, name, names.__globals__, cells)
        frame = Frame(capture, text, ())
        frame.cells, interpreter = own, Statements(capture, frame)
        value = interpreter.visit(site.node, lambda node: start(interpreter))
        returns: Any = False
        if with_rest:
            plan.has_reached_rest = True
            value, returns = interpreter.to_the_end(site.rest or ()), True
        elif isinstance(site.node, ast.stmt):
            value, returns = capture.values[frame.result], capture.values[frame.returns]
            value = value.value if type(value) is Either and value.absent is MISSING else value
        outputs = Outputs(capture)
        make_result = interpreter.visit(
            site.node, lambda node: _results(outputs, site, frame, (returns, value), with_rest)
        )
        region, operands = outputs.region()
    if reason := outside.ledger.objection(origin, region, operands):
        raise Unroll(origin, reason)
    outputs.results = apply_region(region, operands)
    for effect in outputs.effects:
        effect()
    returns, _outcome.value = make_result()
    _outcome.has_returned = bool(decide(returns))
    outputs.finish()
    outside.ledger.note_capture(origin)


def _results(
    outputs: Outputs, site: Construct, frame: Frame, result: object, with_rest: bool
) -> Any:
    """Of all that has been assigned, only what can still be read is a result."""
    capture, make_result = outputs.capture, outputs.maker_of(result)
    dead = {name for name in frame.cells if not site.is_live(name, with_rest)}
    skipped = {id(frame.cells[name]) for name in dead}
    for name in dead & site.private_lists:
        skipped.add(id(items := capture.originals.get(frame.spot(name))))
        if name in site.private_tables and type(items) is list:
            skipped.update(map(id, items))
    for spot in list(capture.values):
        if not capture.birth(spot.holder) and spot.holder not in skipped:
            outputs.change(spot)
    outputs.write_back()
    return make_result
