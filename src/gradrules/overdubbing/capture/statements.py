"""Running the user's statements on stand-ins.

`break`, `continue` and `return` set flags. Where those vary, the rest of a block is an arm.
"""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.callstack import user_line
from gradrules.core.levels import Box
from gradrules.core.reachable import MISSING
from gradrules.overdubbing import reading
from gradrules.overdubbing.capture import containers, flow, objects
from gradrules.overdubbing.capture.builtins import negated
from gradrules.overdubbing.capture.frames import Definition, Frame
from gradrules.overdubbing.capture.interpreter import SourceInterpreter
from gradrules.overdubbing.capture.library import constant
from gradrules.overdubbing.capture.memory import is_array
from gradrules.overdubbing.capture.state import Either, Raised, Spot, Stretch
from gradrules.overdubbing.capture.turns import repeat
from gradrules.overdubbing.scopes import local_names
from gradrules.overdubbing.sites import contains
from gradrules.program.regions.tracer import NeedsConstant, Uncapturable

_DEEPEST = 24  # calls, as a recursion that a stand-in decides never ends
_MOST_REENTRIES = 100  # on paths not taken, whose number doubles with each level


class Statements(SourceInterpreter):
    _running: tuple[ast.AST, ...] = ()
    _reentries = 0

    def _flag(self, spot: Spot) -> Any:
        return self.capture.present(self.capture.values[spot])

    def _set(self, value: Any, *spots: Spot) -> None:
        self.capture.values.update(dict.fromkeys(spots, value))

    def run_function(self, f: Definition, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._reentries += f.node in self._running and not self.capture.is_real
        if len(self._running) > _DEEPEST or self._reentries > _MOST_REENTRIES:
            raise NeedsConstant("it is recursive")
        frame = Frame(self.capture, f.source, sorted(local_names(f.node)), f.parent)
        for name, value in f.arguments(self.capture, args, kwargs).items():
            frame.store(name, value)
        frame.first_argument = args[0] if args else None
        self._running += (f.node,)
        try:
            if isinstance(f.node, ast.Lambda):
                result = self.inside(frame, self.visit, f.node.body)
            else:
                result = self.inside(frame, self.to_the_end, f.node.body)
        finally:
            self._running = self._running[:-1]
        frame.forget()
        return result

    def to_the_end(self, block: Sequence[ast.stmt]) -> Any:
        """The function's result."""
        self.block([*block, ast.copy_location(ast.Return(None), block[-1])] if block else [])
        if not block:
            self._unless_skipped(lambda: self._Return(ast.Return(None)))
        result = self.capture.values[self.frame.result]
        return result.value if type(result) is Either and result.absent is MISSING else result

    def block(self, statements: Sequence[ast.stmt]) -> None:
        for i, statement in enumerate(statements):
            if self._flag(self.frame.skips) is not False:
                return self._unless_skipped(functools.partial(self.block, statements[i:]))
            self.visit(statement)

    def _unless_skipped(self, rest: Any) -> None:
        frame = self.frame

        def onwards() -> None:
            self._set(False, frame.skips, frame.breaks, frame.returns)
            rest()

        flow.branch(
            self.capture, self._flag(frame.skips), lambda: self._set(True, frame.skips), onwards
        )

    def _Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def _Pass(self, node: ast.stmt) -> None:
        pass

    _Global = _Nonlocal = _Pass

    def _Continue(self, node: ast.Continue) -> None:
        self._set(True, self.frame.skips)

    def _Break(self, node: ast.Break) -> None:
        self._set(True, self.frame.skips, self.frame.breaks)

    def _Return(self, node: ast.Return) -> None:
        frame = self.frame
        self._set(node.value and self.visit(node.value), frame.result)
        self._set(True, frame.skips, frame.breaks, frame.returns)

    def _Raise(self, node: ast.Raise) -> None:
        error = None
        with contextlib.suppress(Uncapturable), self.capture.tentatively():
            if node.exc is not None and node.cause is None:
                error = self.visit(node.exc)
                error = error() if isinstance(error, type) else error
                error.add_note(f"gradrules: raised at {user_line()}")
        raise Raised("it raises an error", error)

    def _Assert(self, node: ast.Assert) -> None:
        if __debug__:
            if (holds := self.test(node.test)) is False:
                raise Raised("an assertion fails", None)
            self.capture.tracer.require(holds, "an assertion fails")

    def _If(self, node: ast.If, condition: Any = None) -> None:
        arms = [functools.partial(self.block, arm) for arm in (node.body, node.orelse)]
        flow.branch(self.capture, self.test(node.test) if condition is None else condition, *arms)

    def _With(self, node: ast.With) -> None:
        """Only `np.errstate`, where it silences NumPy. A region is silent anyway."""
        for item in node.items:
            call = item.context_expr
            is_errstate = isinstance(call, ast.Call) and self.visit(call.func) is np.errstate
            if not is_errstate or item.optional_vars is not None:
                raise Uncapturable("it has a with statement")
            if any(self.visit(keyword.value) != "ignore" for keyword in call.keywords):  # type: ignore[attr-defined]
                raise Uncapturable("it has NumPy tell of floating-point errors")
        self.block(node.body)

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        decorators = list(map(self.visit, node.decorator_list))
        function: object = self._Lambda(node)
        for decorator in reversed(decorators):
            function = self.call(decorator, [function], {})
        self.frame.store(node.name, function)

    def _For(self, node: ast.For, items: Any = MISSING) -> None:
        def turn(item: object) -> Any:
            self.assign(node.target, item)
            return self._turn(node, broke)

        items = self.lazily(node.iter) if items is MISSING else items
        broke = flow.new_variable(self.capture, False)
        self.each(items, turn, contains(node.body, ast.Break) or contains(node.body, ast.Return))
        self._after_loop(node, broke)

    def _While(self, node: ast.While) -> None:
        def turn(index: object) -> Any:
            body = functools.partial(self._turn, node, broke)
            return flow.branch(self.capture, self.test(node.test), body, lambda: True)

        self.capture.is_at_start = False
        broke = flow.new_variable(self.capture, False)
        repeat(self.capture, None, turn, True)
        if isinstance(node.test, ast.Constant) and node.test.value:  # only a jump has ended it
            self._set(True, broke, *[self.frame.returns] * (not contains(node.body, ast.Break)))
        self._after_loop(node, broke)

    def _turn(self, node: ast.For | ast.While, broke: Spot) -> Any:
        """Whether it ends the loop."""
        frame = self.frame
        self._set(False, frame.returns)
        self.block(node.body)
        stop = self._flag(frame.breaks)
        self._set(False, frame.skips, frame.breaks)
        self._set(stop, broke)
        return stop

    def _after_loop(self, node: ast.For | ast.While, broke: Spot) -> None:
        frame = self.frame
        has_broken = self.capture.values.pop(broke)
        self._set(self._flag(frame.returns), frame.skips, frame.breaks)
        if node.orelse:

            def otherwise() -> None:
                self._set(False, frame.skips, frame.breaks, frame.returns)
                self.block(node.orelse)

            flow.branch(self.capture, negated(self.capture, has_broken), otherwise, lambda: None)

    def _Assign(self, node: ast.Assign) -> None:
        match node:
            case ast.Assign([target], ast.BinOp(left, ast.Add(), ast.Constant(int() as step))):
                is_simple = isinstance(getattr(target, "value", target), ast.Name)
                is_simple &= not isinstance(target, ast.Subscript)
                if is_simple and ast.unparse(target) == ast.unparse(left):
                    if self._counts(self._place_of(target), step):
                        return
        unpacks = len(node.targets) == 1 and isinstance(node.targets[0], (ast.Tuple, ast.List))
        value = self.lazily(node.value) if unpacks else self.visit(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.visit(node.value))

    def assign(self, target: ast.expr, value: object) -> None:
        if not isinstance(target, (ast.Tuple, ast.List)):
            return self._put(self._place_of(target), value)
        items, targets = self.all_of(value), list(target.elts)
        for i, each in enumerate(targets):
            if isinstance(each, ast.Starred) and len(items) >= len(targets) - 1:
                end, targets[i] = i + len(items) - len(targets) + 1, each.value
                items[i:end] = [containers.new_list(self.capture, items[i:end])]
        for each, item in zip(targets, items, strict=True):
            self.assign(each, item)

    def _place_of(self, target: ast.expr) -> tuple[str, Any, Any]:
        """Its kind, what it is a part of, and its name or key."""
        if isinstance(target, ast.Name):
            return "variable", None, target.id
        if isinstance(target, ast.Attribute):
            return "attribute", self.visit(target.value), target.attr
        assert isinstance(target, ast.Subscript)
        return "item", self.visit(target.value), self.visit(target.slice)

    def _put(self, place: tuple[str, Any, Any], value: object) -> None:
        kind, owner, key = place
        if kind == "variable":
            self.frame.store(key, value)
        else:
            (objects.set_item if kind == "item" else objects.set_attribute)(self, owner, key, value)

    def _AugAssign(self, node: ast.AugAssign) -> None:
        kind, owner, key = place = self._place_of(node.target)
        step = node.value.value if isinstance(node.value, ast.Constant) else None
        sign = {ast.Add: 1, ast.Sub: -1}.get(type(node.op))
        if self._counts(place, sign * step if sign and type(step) is int else None):
            return
        if kind == "variable":
            old = self.frame.load(key)
        else:
            old = (objects.item if kind == "item" else objects.attribute)(self, owner, key)
        new = objects.operate_in_place(self, type(node.op).__name__, old, self.visit(node.value))
        # To put an object back where it is would count as an assignment, which may be refused.
        is_in_place = (is_array(old) and kind != "item" and not isinstance(old, Box)) or new is old
        is_view = type(old) is Stretch and is_array(owner)
        if not (is_view or (is_in_place and objects.is_plain_place(self.capture, *place))):
            self._put(place, new)

    def _counts(self, place: tuple[str, Any, Any], step: int | None) -> bool:
        """Add to a counter that outlasts the call. To `prepare`, that is no read of it."""
        capture, (kind, owner, key) = self.capture, place
        if kind == "variable":
            owner, is_outside = self.frame.holder(key)
        else:
            is_outside = not is_array(owner) and containers.is_outside(capture, owner)
        if not is_outside:
            return False
        key = constant(capture, key)
        spot = capture.spot(owner, kind, key, counts=True)  # type: ignore[arg-type]
        if spot._replace(counts=False) in capture.values:  # this capture has assigned it
            return False
        if (value := reading.counter_at(kind, owner, key, step is not None)) is MISSING:
            return False
        if step is None or type(value) is not int:
            raise Uncapturable(f"it adds to {key}, which outlasts the call")
        capture.assign(
            spot, objects.operate(self, "Add", capture.earlier(spot, capture.values), step)
        )
        return True
