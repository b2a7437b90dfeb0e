"""`prepare`: trace once for each kind of arguments, compile, and replay while the guards hold."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Literal, ParamSpec, TypeVar, get_args

from gradrules.arrays.scratch import Scratch, is_scratch, scratch_copy
from gradrules.arrays.views import read_only
from gradrules.callstack import user_site
from gradrules.core.containers import flatten, flatten_data, map_leaves
from gradrules.core.float_errors import raising
from gradrules.core.levels import Trace, live_traces, this_thread, top_trace
from gradrules.core.locks import new_lock
from gradrules.core.operation import Operation
from gradrules.core.telling import give
from gradrules.core.transformed import Transformed
from gradrules.core.values import Function
from gradrules.dispatch.pickling import NumpyRules
from gradrules.dispatch.wrappers import imported_by_name, look_up
from gradrules.errors import ArgumentError, Notice, name_of
from gradrules.program.allowance import MAX_KEPT, MAX_TRACES, Allowance
from gradrules.program.calling import ForReplay, TracedCall, followers, plain_copy
from gradrules.program.collector import collector_paused
from gradrules.program.filling import filled
from gradrules.program.handlers import has_outcome
from gradrules.program.ir import GuardMiss
from gradrules.program.outside.gathering import NOTHING_NEW
from gradrules.program.outside.replaying import Surroundings
from gradrules.program.outside.writes import containers_in
from gradrules.program.recording import read_arguments
from gradrules.program.region import every_step
from gradrules.program.regions.ledger import Ledger
from gradrules.program.variants import Engine, Passes, Variant, layout, parting
from gradrules.traces.debug import NonFiniteError, debugging, fault_in, is_debugging

P = ParamSpec("P")
R = TypeVar("R")
Changes = Literal["warn", "follow", "ignore"]
_MAX_OBSTACLES = 3  # in a row: a first call may only have filled a cache
_MAX_WARM_UPS = 2  # traces that are dropped because they may have filled one


class Prepared(Transformed, Generic[P, R]):
    """The result of `prepare`. It may be called from several threads at once."""

    def __init__(
        self,
        function: Callable[P, R],
        engine: Engine,
        passes: Passes = None,
        changes: Changes = "warn",
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._engine, self._passes = function, engine, passes
        self._changes = changes
        self._tracing = new_lock()
        self._promoted: set[str] = set()  # the names of arrays that have become inputs
        self._gave_up = False
        self._passed_a_rule = False  # which overdub would use, to another result
        self.reset()

    def __repr__(self) -> str:
        return f"<prepared {name_of(self._function)}>"

    def __reduce__(self) -> Any:
        """Traces stay behind. Rules for NumPy's functions go along, as the state."""
        module, name = getattr(self, "__module__", ""), getattr(self, "__qualname__", "")
        if module != "__main__" and look_up(sys.modules.get(module), name) is self:
            # It was decorated, and so has taken its function's name.
            return imported_by_name, (module, name), NumpyRules()
        return Prepared, (self._function, self._engine, self._passes, self._changes), NumpyRules()

    def __setstate__(self, rules: NumpyRules) -> None:
        """Unpickling them has declared them."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _around(self, change: Callable[[Function], Function]) -> Function:
        """Inside another trace it is only its function. Outside, it keeps what it has compiled."""
        if _enclosing_trace((), {}) is None:
            return self
        return Prepared(change(self._function), "numpy")

    def reset(self) -> None:
        """Forget every trace, and with them what was read from globals, closures and attributes."""
        self._variants: dict[Hashable, list[Variant]] = {}
        self._obstacles: dict[Hashable, list[str]] = {}
        self._warm_ups: Counter[Hashable] = Counter()
        self._allowance = Allowance()

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if live_traces and _enclosing_trace(args, kwargs) is not None:
            return self._inside(args, kwargs)  # type: ignore[no-any-return]
        key, inputs, objects = read_arguments(args, kwargs)
        if errors := raising():
            key += errors
        variants = self._variants.get(key) or []
        for variant in variants:
            if variant.checked != Operation.declarations and not variant.is_current():
                continue
            if variant.strides is not None and variant.strides != layout(inputs):
                continue
            try:
                if variant.gather is None or (found := variant.gather(objects)) is NOTHING_NEW:
                    result: R = variant.run(*inputs)
                elif found is None:
                    continue
                else:
                    result = variant.surroundings.replay(variant.run, inputs, found, (args, kwargs))
            except (GuardMiss, IndexError):  # tracing again raises the latter at the user's line
                continue
            except Exception as error:
                if variant.catches_errors and not isinstance(error, Warning):
                    continue
                raise
            for notice in variant.notices:
                give(notice)
            if variant is not variants[0]:
                self._variants[key] = [variant, *[v for v in variants if v is not variant]]
            self._allowance.replays += 1
            break
        else:
            result = self._miss(key, args, kwargs, variants)
        if debugging and is_debugging() and fault_in(flatten_data(result)[0]):
            self._debug(result, args, kwargs)
        return result

    def _debug(self, replayed: object, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """A replay keeps no lines. An eager call finds the source, if it has the same fault."""
        eager = flatten_data(self._uncompiled(args, kwargs))[0]
        if fault_in(eager) is None:
            raise NonFiniteError(
                f"the replay of {name_of(self._function)} is {fault_in(flatten_data(replayed)[0])} "
                "where its eager call is finite. Something that it read has changed since it was "
                "traced (call .reset()), or one of its passes is wrong."
            )

    def _inside(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Within another trace, the function is part of what is being traced."""
        if any(map(is_scratch, flatten((args, kwargs))[0])):
            args, kwargs = map_leaves(
                lambda leaf: scratch_copy(leaf) if type(leaf) is Scratch else leaf,
                (args, kwargs),
            )
        return self._function(*args, **kwargs)

    def _miss(
        self, key: Hashable, args: Sequence[Any], kwargs: dict[str, Any], tried: Sequence[Variant]
    ) -> Any:
        """No trace fits this call, so make one, unless that would be in vain."""
        _, inputs, objects = read_arguments(args, kwargs)
        current = [variant for variant in tried if variant.is_current()]
        found = {v: NOTHING_NEW if v.gather is None else v.gather(objects) for v in current}
        # These fit what the function reads, so one of their guards must have missed.
        paths = [variant for variant in current if found[variant] is not None]
        for variant in paths[:1]:
            variant.surroundings.tell(found[variant][1])  # type: ignore[index]
        if cause := self._against_tracing(key, current, paths, objects):
            return self._eagerly(cause, args, kwargs)
        with self._tracing, collector_paused():
            # Another thread may have traced this path in the meantime.
            if any(variant not in tried for variant in self._variants.get(key, ())):
                return self(*args, **kwargs)
            self._allowance.traces += 1
            for variant in () if paths else current:
                self._promoted.update(variant.surroundings.deferred())
            call = self._trace(args, kwargs, current)
            old = [read for read in call.outside.reads.values() if read.is_earlier]
            if old and not paths and self._changes == "warn":
                current[0].surroundings.tell(old[0])
            self._passed_a_rule |= call.outside.passed_a_rule
            self._promoted |= call.own_changes.work_arrays
            if not self._accepts(key, call):
                return call.result
            variant = self._compiled(call, inputs)
            self._keep(key, variant)
        return self._first_result(call, variant, inputs, args, kwargs)

    def _accepts(self, key: Hashable, call: TracedCall) -> bool:
        """Whether a trace is to be compiled. Those that are not are counted."""
        if obstacle := call.outside.obstacle:
            self._obstacles.setdefault(key, []).append(obstacle)
            return False
        self._obstacles.pop(key, None)
        if call.own_changes.may_be_warm_up and self._warm_ups[key] < _MAX_WARM_UPS:
            self._warm_ups[key] += 1
            return False
        return True

    def _first_result(
        self,
        call: TracedCall,
        variant: Variant,
        inputs: list[Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """A replay's, so that it rounds as later calls do, unless that would do something twice."""
        has_calls = self._passes is None and any(
            step.sealed and step.op is not has_outcome for step in every_step(variant.program.steps)
        )
        if variant.surroundings.acts or has_calls:
            return call.result
        try:
            return variant.run(*inputs, *call.read_inputs)
        except GuardMiss:
            if is_debugging():  # the check for NaN may have hidden one that only the replay has
                with contextlib.suppress(GuardMiss):
                    replayed = variant.without_checks()(*inputs, *call.read_inputs)
                    if fault_in(flatten_data(replayed)[0]):
                        self._debug(replayed, args, kwargs)
            return call.result

    def _against_tracing(
        self, key: Hashable, current: list[Variant], paths: list[Variant], objects: list[object]
    ) -> str:
        """Why tracing again would be in vain, if it would."""
        if len(obstacles := self._obstacles.get(key, [])) >= _MAX_OBSTACLES:
            return f"that {obstacles[-1]}, which a replay cannot do: move that out of it"
        kept = sum(map(len, self._variants.values()))
        if len(paths) < MAX_TRACES and self._allowance.allows(None if current else key, kept):
            return ""
        if len(paths) > 1:
            return parting(paths)
        if current and not paths:
            name = current[0].surroundings.difference(objects)
            return (
                f"that {name} keeps changing: only floats, and arrays and columns of one form, may"
            )
        return (
            "that the shapes of its arguments, or those that are not floats or arrays, keep "
            "changing: pass a number that varies as a float or as np.array(i)"
        )

    def _trace(
        self, args: Sequence[Any], kwargs: dict[str, Any], others: Sequence[Variant] = ()
    ) -> TracedCall:
        purpose = ForReplay(
            changes=self._changes,
            promoted=self._promoted,
            earlier=[read for variant in others for read in variant.surroundings.reads],
            is_unsteady=any(len(paths) >= 4 for paths in list(self._variants.values())),
        )
        ledger = self._ledger(has_parted=bool(others))
        return TracedCall(self._function, args, kwargs, ledger, purpose)

    def _ledger(self, has_parted: bool) -> Ledger:
        refusal = "" if self._passes is None else "passes= are given a straight program"
        return Ledger(refusal, self._engine != "numpy", has_parted)

    def _compiled(self, call: TracedCall, inputs: list[Any]) -> Variant:
        warns = self._changes == "warn"
        surroundings = Surroundings(call.outside, name_of(self._function), warns, call.inputs)
        return Variant(call, surroundings, inputs, self._engine, self._passes)

    def _keep(self, key: Hashable, new: Variant) -> None:
        """Traces that read other settings go, and beyond the limit the oldest."""
        reads = new.surroundings.reads
        others = [v for v in self._variants.get(key, ()) if v.is_current()]
        self._variants[key] = [new, *[v for v in others if v.surroundings.agrees_with(reads)]]
        del self._variants[key][MAX_KEPT:]
        while sum(map(len, self._variants.values())) > MAX_KEPT:
            del self._variants[next(each for each in self._variants if each != key)]

    def _eagerly(self, cause: str, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        if not self._gave_up:
            self._gave_up = True
            message = (
                f"{name_of(self._function)} has been traced {self._allowance.traces} times and "
                f"would be again, so such calls now run without a replay. The cause is {cause}."
            )
            Notice(message, user_site(), RuntimeWarning).issue()
        return self._uncompiled(args, kwargs)

    def _uncompiled(self, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        if any(map(is_scratch, flatten((args, kwargs))[0])):
            return self._trace(args, kwargs).result
        views: dict[int, object] = {}
        args = [
            arg if containers_in(arg) else views.setdefault(id(arg), read_only(arg)) for arg in args
        ]
        function = self._function if self._passed_a_rule else followers[0](self._function, None)
        return map_leaves(plain_copy, function(*args, **kwargs))

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> str:
        """What was fused for these arguments, what stayed in Python, and where the guards are."""
        key, inputs, _ = read_arguments(args, kwargs)
        self(*args, **kwargs)
        variants = self._variants.get(key + raising())
        variant = variants[0] if variants else self._compiled(self._trace(args, kwargs), inputs)
        guards = ", ".join(f"{line} ({n}x)" for line, n in variant.decisions().items())
        heading = f"{name_of(self._function)}: {len(variant.program.steps)} steps"
        return "\n".join([heading, *variant.summary, *variant.flow, f"guards: {guards or 'none'}"])

    def into(self, out: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Fill `out`, a container of arrays shaped like the result, and return it.

        Where `out` has None or a number, the returned container has that part of the result.
        """
        return filled(out, self(*args, **kwargs))


def _enclosing_trace(args: Sequence[Any], kwargs: dict[str, Any]) -> Trace | None:
    for trace in reversed(this_thread.traces):
        if trace.closed is None:
            return trace
    found = top_trace(flatten((args, kwargs))[0])
    return found if found is not None and found.closed is None else None


def prepare(
    function: Callable[P, R],
    /,
    *,
    engine: Engine = "auto",
    passes: Passes = None,
    changes: Changes = "warn",
) -> Prepared[P, R]:
    """Compile a NumPy function, usually a gradient, on its first call.

    Floats and arrays are inputs, also inside objects. For any other change of an argument it traces
    again. What the function reads from elsewhere is fixed at tracing, until `.reset()`: `changes`
    says whether to "warn" when that has changed, to "follow" it instead, or to "ignore" it.
    A list of `passes` replaces the built-in ones, which are in `gradrules.passes`.
    """
    if not callable(function):
        raise ArgumentError(f"prepare takes a function, not {function!r}.")
    if engine not in ("auto", "native", "numpy"):
        raise ArgumentError(f'engine must be "auto", "native" or "numpy", not {engine!r}.')
    if passes is not None and not (isinstance(passes, Sequence) and all(map(callable, passes))):
        raise ArgumentError(
            f"passes must be a list of functions from Program to Program, not {passes!r}."
        )
    if changes not in get_args(Changes):
        raise ArgumentError(f'changes must be "warn", "follow" or "ignore", not {changes!r}.')
    return Prepared(function, engine, None if passes is None else tuple(passes), changes)
