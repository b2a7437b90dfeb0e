"""`prepare`: trace once for each kind of arguments, compile, and replay while the guards hold."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, ParamSpec, TypeVar

import numpy as np

from gradrules.arrays.scratch import Scratch, is_scratch, scratch_copy
from gradrules.arrays.views import read_only
from gradrules.core.containers import flatten, map_leaves
from gradrules.core.levels import (
    Box,
    Trace,
    concrete,
    live_traces,
    this_thread,
    top_trace,
)
from gradrules.core.locks import new_lock
from gradrules.core.operands import is_number
from gradrules.core.operation import Operation
from gradrules.core.transformed import Transformed
from gradrules.core.values import Function
from gradrules.dispatch.pickling import NumpyRules
from gradrules.dispatch.wrappers import imported_by_name, look_up
from gradrules.errors import ArgumentError, CompileError, name_of
from gradrules.program.collector import collector_paused
from gradrules.program.engines.python import compile_python, describe_calls
from gradrules.program.ir import Block, GuardMiss, guard
from gradrules.program.passes.pipeline import Pass, for_replay
from gradrules.program.program import Program
from gradrules.program.recording import read_arguments, record
from gradrules.program.tracer import Tracer
from gradrules.traces.debug import NonFiniteError, debugging, fault_in, is_debugging

P = ParamSpec("P")
R = TypeVar("R")
Engine = Literal["auto", "native", "numpy"]
Passes = Sequence[Pass] | None

MAX_TRACES = 16  # for one kind of arguments
MAX_KINDS = 128
_warned_of_compiler = False


class Variant:
    """One path through the function, compiled."""

    def __init__(
        self, program: Program, tracer: Tracer, inputs: list[Any], engine: Engine, passes: Passes
    ) -> None:
        self.program = for_replay(program, passes)
        self.run, self.summary = _compile(self.program, engine)
        # Rules that the function itself declares are in its trace. Another thread's may not be.
        thread = threading.get_ident()
        self.versions = {
            op: op.version if op.declarer == thread else seen
            for op, seen in tracer.consulted.items()
        }
        self.checked = -1  # the count of declarations at which it was last seen to be current
        self.catches_errors = tracer.catches_errors
        self.notices = list(tracer.notices.values())
        self.strides = _layout(inputs) if tracer.layout_matters else None

    def is_current(self) -> bool:
        declarations = Operation.declarations
        if any(op.version != version for op, version in self.versions.items()):
            return False
        self.checked = declarations
        return True

    def decisions(self) -> Counter[str]:
        """The user's lines where replay may miss."""
        return Counter(step.line for step in self.program.steps if step.op is guard and step.line)


def _layout(inputs: list[Any]) -> list[Any]:
    return [x.strides if x.ndim > 1 else None for x in inputs]


def _compile(program: Program, engine: Engine) -> tuple[Callable[..., Any], list[str]]:
    global _warned_of_compiler
    if engine != "numpy":
        from gradrules.program.engines.native.engine import compile_native

        try:
            return compile_native(program)
        except CompileError as error:
            if engine == "native":
                raise
            if not _warned_of_compiler:
                _warned_of_compiler = True
                message = f"gradrules is using its slower NumPy engine: {error.args[0]}"
                warnings.warn(message, RuntimeWarning, stacklevel=5)
    return compile_python(program), ["engine: numpy", describe_calls(program.steps)]


class Prepared(Transformed, Generic[P, R]):
    """The result of `prepare`. It may be called from several threads at once."""

    def __init__(self, function: Callable[P, R], engine: Engine, passes: Passes = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._engine, self._passes = function, engine, passes
        self._variants: dict[Any, list[Variant]] = {}
        self._tracing = new_lock()
        self._gave_up = False

    def __repr__(self) -> str:
        return f"<prepared {name_of(self._function)}>"

    def __reduce__(self) -> Any:
        """Traces stay behind. Rules for NumPy's functions go along, as the state."""
        module, name = getattr(self, "__module__", ""), getattr(self, "__qualname__", "")
        if module != "__main__" and look_up(sys.modules.get(module), name) is self:
            return (
                imported_by_name,
                (module, name),
                NumpyRules(),
            )  # decorated: it has its function's name
        return Prepared, (self._function, self._engine, self._passes), NumpyRules()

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
        self._variants = {}

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if live_traces and _enclosing_trace(args, kwargs) is not None:
            return self._inside(args, kwargs)  # type: ignore[no-any-return]
        key, inputs = read_arguments(args, kwargs)
        variants = self._variants.get(key) or []
        for variant in variants:
            if variant.checked != Operation.declarations and not variant.is_current():
                continue
            if variant.strides is not None and variant.strides != _layout(inputs):
                continue
            try:
                result: R = variant.run(*inputs)
            except (GuardMiss, IndexError):  # tracing again raises the latter at the user's line
                continue
            except Exception:
                if variant.catches_errors:
                    continue
                raise
            for notice in variant.notices:
                notice.issue()
            if variant is not variants[0]:
                self._variants[key] = [variant, *[v for v in variants if v is not variant]]
            break
        else:
            result = self._miss(key, inputs, args, kwargs, variants)
        if debugging and is_debugging() and fault_in(flatten(result)[0]):
            self._debug(result, args, kwargs)
        return result

    def _debug(self, replayed: object, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """A replay keeps no lines. An eager call finds the source, if it has the same fault."""
        eager = flatten(self._uncompiled(args, kwargs))[0]
        if fault_in(eager) is None:
            raise NonFiniteError(
                f"the replay of {name_of(self._function)} is {fault_in(flatten(replayed)[0])} "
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
        self,
        key: Sequence[Any],
        inputs: list[Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tried: Sequence[Any],
    ) -> Any:
        current = [variant for variant in tried if variant.is_current()]
        if len(current) >= MAX_TRACES:
            return self._eagerly(current, args, kwargs)
        with self._tracing, collector_paused():
            # Another thread may have traced this path in the meantime.
            if any(variant not in tried for variant in self._variants.get(key, ())):
                return self(*args, **kwargs)
            program, tracer, traced_result = self._trace(args, kwargs)
            variant = Variant(program, tracer, inputs, self._engine, self._passes)
            if key not in self._variants and len(self._variants) >= MAX_KINDS:
                del self._variants[next(iter(self._variants))]
            self._variants[key] = [
                variant,
                *filter(Variant.is_current, self._variants.get(key, ())),
            ]
        try:
            return variant.run(*inputs)  # so that the first call rounds as the later ones do
        except GuardMiss:
            if is_debugging():  # the check for NaN may have hidden one that only the replay has
                self._debug_unchecked(variant.program, inputs, args, kwargs)
            return traced_result

    def _debug_unchecked(
        self, program: Program, inputs: list[Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        steps = [step for step in program.steps if step.op is not guard or step.line]
        unchecked = Block(program.inputs, steps, program.outputs, program.structure)
        with contextlib.suppress(GuardMiss):
            if fault_in(flatten(result := compile_python(unchecked)(*inputs))[0]):
                self._debug(result, args, kwargs)

    def _trace(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Program, Tracer, Any]:
        with Tracer(checks=True) as tracer:
            tracer.is_unsteady = any(len(paths) >= 4 for paths in list(self._variants.values()))
            program, result = record(tracer, self._function, args, kwargs)
        return program, tracer, map_leaves(_plain_copy, result)

    def _eagerly(
        self, tried: Sequence[Variant], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> object:
        if not self._gave_up:
            self._gave_up = True
            warnings.warn(
                f"{name_of(self._function)} has been traced {MAX_TRACES} times and its guards "
                f"still miss, so such calls now run eagerly. The cause is {_culprit(tried)}: "
                "use np.where for a branch, and NumPy's functions in place of float() and math.",
                RuntimeWarning,
                stacklevel=4,
            )
        return self._uncompiled(args, kwargs)

    def _uncompiled(self, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        if any(map(is_scratch, flatten((args, kwargs))[0])):
            return self._trace(args, kwargs)[2]
        args, kwargs = map_leaves(read_only, (args, kwargs))
        return map_leaves(_plain_copy, self._function(*args, **kwargs))

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> str:
        """What was fused for these arguments, what stayed in Python, and where the guards are."""
        key, inputs = read_arguments(args, kwargs)
        self(*args, **kwargs)
        variants = self._variants.get(key)
        variant = variants[0] if variants else None
        if variant is None:
            variant = Variant(*self._trace(args, kwargs)[:2], inputs, self._engine, self._passes)
        guards = ", ".join(f"{line} ({n}x)" for line, n in variant.decisions().items())
        heading = f"{name_of(self._function)}: {len(variant.program.steps)} steps"
        return "\n".join([heading, *variant.summary, f"guards: {guards or 'none'}"])

    def into(self, out: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Fill `out`, a container of arrays shaped like the result, and return it.

        Where `out` has None or a number, the returned container has that part of the result.
        """
        results, structure = flatten(self(*args, **kwargs))
        buffers, given = flatten(out)
        if given != structure:
            raise ArgumentError(
                "`out` must be a container like the result, with the parts "
                f"{structure.paths('out')}."
            )
        targets = list(zip(buffers, results, structure.paths("out"), strict=True))
        for buffer, result, path in targets:
            if buffer is not None and hasattr(result, "toarray"):
                raise ArgumentError(f"{path} must be None: a sparse result cannot be filled in.")
            if isinstance(buffer, np.ndarray) and not (
                is_number(result)
                and buffer.shape == np.shape(result)
                and np.can_cast(np.result_type(result), buffer.dtype, "same_kind")
                and buffer.flags.writeable
            ):
                raise ArgumentError(
                    f"{path} must be a writable array of shape {np.shape(result)} that can hold "
                    f"{np.asarray(result).dtype}, but it is {buffer.dtype} of shape {buffer.shape}."
                )
        for buffer, result, _ in targets:
            if isinstance(buffer, np.ndarray):
                buffer[...] = result
        if all(isinstance(buffer, np.ndarray) for buffer in buffers):
            return out
        return structure.build(b if isinstance(b, np.ndarray) else r for b, r, _ in targets)


def _culprit(variants: Sequence[Variant]) -> str:
    """The first line at which two traces part."""
    steps = [[s for s in v.program.steps if s.keep and s.line] for v in variants[:2]]
    for a, b in zip(*steps, strict=False):
        if a.op is guard and b.op is guard and not np.array_equal(a.args[1], b.args[1]):
            return f"the decision at {a.line}"
    varying = [step for step in steps[0] if step.op is not guard] or steps[0]
    return f"the result of the call at {varying[0].line}" if varying else "the arguments' layout"


def _enclosing_trace(args: Sequence[Any], kwargs: dict[str, Any]) -> Trace | None:
    for trace in reversed(this_thread.traces):
        if trace.closed is None:
            return trace
    found = top_trace(flatten((args, kwargs))[0])
    return found if found is not None and found.closed is None else None


def _plain_copy(leaf: object) -> object:
    leaf = concrete(leaf) if isinstance(leaf, Box) else leaf
    return leaf.copy() if type(leaf) is np.ndarray else leaf


def prepare(
    function: Callable[P, R], /, *, engine: Engine = "auto", passes: Passes = None
) -> Prepared[P, R]:
    """Compile a NumPy function, usually a gradient, on its first call.

    Floats and arrays are inputs. Other arguments are static, and each new value traces again.
    What the function reads from elsewhere is fixed at tracing, until `.reset()`.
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
    return Prepared(function, engine, None if passes is None else tuple(passes))
