"""Evaluating the user's expressions on stand-ins."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gradrules.core.reachable import MISSING, load
from gradrules.core.refusals import forget_since, next_serial
from gradrules.overdubbing.capture import (
    builtins,
    calls,
    containers,
    flow,
    objects,
    stretches,
    walks,
)
from gradrules.overdubbing.capture.builtins import negated, truth
from gradrules.overdubbing.capture.forms import is_same
from gradrules.overdubbing.capture.frames import Definition, Frame
from gradrules.overdubbing.capture.library import constant
from gradrules.overdubbing.capture.memory import ArrayRef, entered, is_array
from gradrules.overdubbing.capture.options import for_each_case, has_options
from gradrules.overdubbing.capture.state import Capture, Either, Stretch
from gradrules.overdubbing.capture.turns import Visit, repeat_over
from gradrules.program.regions.tracer import NeedsConstant, Uncapturable
from gradrules.tracked import TrackedScalar

_CONVERSIONS = {ord("r"): repr, ord("s"): str, ord("a"): ascii}


@dataclass(eq=False)
class Generator:
    """A generator expression that is given straight to a call, which takes its items."""

    node: ast.GeneratorExp
    frame: Frame
    first: Any  # what its first clause runs over


class SourceInterpreter:
    """A method `_Name` evaluates the node `ast.Name`. Statements are in `statements.py`."""

    def __init__(self, capture: Capture, frame: Frame) -> None:
        self.capture, self.frame = capture, frame
        self._place: tuple[object, int] = (None, 0)  # that the real stack shows

    def run_function(self, f: Definition, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def assign(self, target: ast.expr, value: object) -> None:
        raise NotImplementedError

    def call(self, f: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return calls.call(self, f, args, kwargs)

    def partial(self, f: object, /, *args: object, **kwargs: object) -> object:
        return self.capture.made(calls.Curried(f, args, kwargs))

    def inside(self, frame: Frame, action: Callable[..., Any], *args: object) -> Any:
        outer, self.frame = self.frame, frame
        try:
            return action(*args)
        finally:
            self.frame = outer

    def visit(self, node: Any, method: Callable[..., Any] | None = None) -> Any:
        """The value of an expression. It may be an `Either`, or lost."""
        self.capture.spend()
        method = method or getattr(self, f"_{type(node).__name__}", self._unknown)
        outer, place = self._place, (self.frame.source, node.lineno)
        if outer[0] is place[0] and outer[1] == place[1]:
            return method(node)
        self._place = place
        try:
            return self.frame.source.run_at(node.lineno, _without_errors, method, node)
        finally:
            self._place = outer

    def _unknown(self, node: ast.AST) -> None:
        raise Uncapturable(f"it has syntax that is not compiled ({type(node).__name__})")

    def test(self, node: ast.expr) -> Any:
        """The truth of an expression, where its value is of no other use."""
        if isinstance(node, ast.BoolOp):
            return self.junction(node, 0, self.test(node.values[0]), self.test)
        return self.visit(node, lambda node: truth(self, self.visit(node)))

    def junction(self, node: ast.BoolOp, at: int, value: Any, evaluate: Any) -> Any:
        """`and` or `or`, from the operand that has this value."""
        if at + 1 == len(node.values):
            return value
        is_and = isinstance(node.op, ast.And)
        arms = [
            lambda: self.junction(node, at + 1, evaluate(node.values[at + 1]), evaluate),
            lambda: not is_and if evaluate == self.test else value,
        ]
        return flow.branch(self.capture, truth(self, value), *arms[:: 1 if is_and else -1])

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        return self.junction(node, 0, self.visit(node.values[0]), self.visit)

    def _IfExp(self, node: ast.IfExp, condition: Any = None) -> Any:
        arms = [functools.partial(self.visit, arm) for arm in (node.body, node.orelse)]
        condition = self.test(node.test) if condition is None else condition
        return flow.branch(self.capture, condition, *arms)

    def _Constant(self, node: ast.Constant) -> object:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        return self.frame.load(node.id)

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.assign(node.target, value := self.visit(node.value))
        return value

    def _Attribute(self, node: ast.Attribute) -> Any:
        return objects.attribute(self, self.visit(node.value), node.attr)

    def _Subscript(self, node: ast.Subscript) -> Any:
        return objects.item(self, self.visit(node.value), self.visit(node.slice))

    def _Slice(self, node: ast.Slice) -> slice:
        return slice(*[part and self.visit(part) for part in (node.lower, node.upper, node.step)])

    def _BinOp(self, node: ast.BinOp) -> Any:
        operands = self.visit(node.left), self.visit(node.right)
        return objects.operate(self, type(node.op).__name__, *operands)

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return negated(self.capture, self.test(node.operand))
        return objects.operate(self, type(node.op).__name__, self.visit(node.operand))

    def _Compare(self, node: ast.Compare) -> Any:
        def onwards(left: Any, at: int) -> Any:
            right = self.visit(node.comparators[at])
            result = self._compared(node.ops[at], left, right)
            if at + 1 == len(node.ops):
                return result
            later = functools.partial(onwards, right, at + 1)
            return flow.branch(self.capture, truth(self, result), later, lambda: result)

        return onwards(self.visit(node.left), 0)

    def _compared(self, op: ast.cmpop, a: Any, b: Any) -> Any:
        if isinstance(op, (ast.Is, ast.IsNot, ast.In, ast.NotIn)) and has_options(a, b):
            return for_each_case(self.capture, functools.partial(self._compared, op), a, b)
        if isinstance(op, (ast.Is, ast.IsNot)):
            found = self._is(a, b) if b is None else self._is(b, a)
        elif isinstance(op, (ast.In, ast.NotIn)):
            found = self._is_in(a, self.capture.present(b))
        else:
            return objects.operate(self, type(op).__name__, a, b)
        return found if isinstance(op, (ast.Is, ast.In)) else negated(self.capture, found)

    def _is(self, a: Any, b: Any) -> Any:
        capture = self.capture
        if b is None and type(a) is Either and a.absent is None:
            return negated(capture, capture.scalar(a.flag))
        a, b = capture.present(a), capture.present(b)
        if a is b or a is None or b is None:
            return a is b
        is_copy = id(a) in capture.copies or id(b) in capture.copies
        if is_copy or any(is_array(x) or type(x) in (TrackedScalar, tuple) for x in (a, b)):
            raise NeedsConstant("it asks whether two values are one object")
        return False

    def _is_in(self, value: Any, container: Any) -> Any:
        capture = self.capture
        if type(container) is dict:
            found = containers.dict_item(capture, container, constant(capture, value))
            may_lack = type(found) is Either and found.absent is MISSING
            return found.flag if may_lack else found is not MISSING
        if type(container) in (str, range) and type(entered(capture, value)) is not TrackedScalar:
            return constant(capture, value) in container
        is_view = type(container) is walks.Walk and container.table is not None
        if type(container) not in (list, tuple) and not is_view:
            raise Uncapturable(f"it searches a {type(container).__name__}")
        items = walks.items_of(capture, container)

        def onwards(at: int) -> Any:
            if at == len(items) or (is_same(items[at], value) and type(value) is not ArrayRef):
                return at < len(items)
            is_equal = truth(self, objects.operate(self, "Eq", value, items[at]))
            return flow.branch(capture, is_equal, lambda: True, lambda: onwards(at + 1))

        return onwards(0)

    def _values(self, nodes: Sequence[ast.expr]) -> list[Any]:
        found = []
        for node in nodes:
            is_starred = isinstance(node, ast.Starred)
            found += self.all_of(self.lazily(node.value)) if is_starred else [self.visit(node)]  # type: ignore[attr-defined]
        return found

    def _Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self._values(node.elts))

    def _List(self, node: ast.List) -> list[Any]:
        return containers.new_list(self.capture, self._values(node.elts))

    def _Dict(self, node: ast.Dict) -> Any:
        parts: dict[object, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                parts |= self._mapping(value)
            else:
                name = constant(self.capture, self.visit(key))
                parts[name] = self.visit(value)
        return containers.built(self.capture, dict, parts)

    def _mapping(self, node: ast.expr) -> dict[Any, Any]:
        if type(table := self.capture.present(self.visit(node))) is not dict:
            raise Uncapturable(f"it unpacks a {type(table).__name__}")
        return containers.whole_dict(self.capture, table)

    def _JoinedStr(self, node: ast.JoinedStr) -> str:
        return "".join(map(self.visit, node.values))

    def _FormattedValue(self, node: ast.FormattedValue) -> str:
        value = constant(self.capture, self.visit(node.value))
        value = _CONVERSIONS[node.conversion](value) if node.conversion in _CONVERSIONS else value
        return format(value, self.visit(node.format_spec) if node.format_spec else "")

    def _Lambda(self, node: ast.Lambda | ast.FunctionDef) -> Definition:
        given, frame = node.args, self.frame
        pairs = zip(given.kwonlyargs, given.kw_defaults, strict=True)
        defaults = list(map(self.visit, given.defaults))
        keywords = {arg.arg: self.visit(value) for arg, value in pairs if value is not None}
        around: Frame | None = frame
        while around is not None:
            around.is_closed_over, around = True, around.parent
        return self.capture.made(Definition(node, frame.source, frame, defaults, keywords))

    def _Call(self, node: ast.Call) -> Any:
        f = self.visit(node.func)
        if f is super and not node.args:
            after = load(self.frame.source.closure["__class__"], "")
            return objects.Super(self.frame.first_argument, after)  # type: ignore[arg-type]
        is_lazy = len(node.args) > 0 and isinstance(node.args[0], ast.GeneratorExp)
        args = [*map(self.lazily, node.args[:is_lazy]), *self._values(node.args[is_lazy:])]
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            new = (
                {keyword.arg: self.visit(keyword.value)}
                if keyword.arg
                else self._mapping(keyword.value)
            )
            if new.keys() & kwargs.keys():
                raise TypeError("a keyword is given twice")
            kwargs |= new
        return self.call(f, args, kwargs)

    def lazily(self, node: ast.expr) -> Any:
        """A value whose items are about to be taken."""
        if not isinstance(node, ast.GeneratorExp):
            return self.visit(node)
        return Generator(node, self.frame, self.lazily(node.generators[0].iter))

    def as_value(self, value: object) -> object:
        if type(value) is Generator:
            raise Uncapturable("it passes on a generator")
        return value

    def each(self, items: Any, visit: Visit, stops: bool = False) -> None:
        """Visit all items. With `stops`, a visit returns whether it is the last."""
        if type(items) is Generator:
            node = items.node
            self._comprehend(node, items.frame, items.first, node.elt, visit, stops)
        else:
            as_walk = stretches.as_walk if type(items) is Stretch else walks.walk_of
            repeat_over(self.capture, as_walk(self.capture, items), visit, stops)

    def all_of(self, items: Any) -> list[Any]:
        if type(items) is Generator:
            items = self.call(list, [items], {})
        return walks.items_of(self.capture, items)

    def _comprehend(
        self, node: Any, outer: Frame, first: Any, element: ast.expr, visit: Visit, stops: bool
    ) -> None:
        targets = [n for clause in node.generators for n in ast.walk(clause.target)]
        names = [n.id for n in targets if isinstance(n, ast.Name)]
        frame, consumer = Frame(self.capture, outer.source, names, outer), self.frame

        def clause(at: int, items: Any) -> Any:
            stopped = flow.new_variable(self.capture, False)

            def turn(item: object) -> Any:
                self.assign(node.generators[at].target, item)
                self.capture.values[stopped] = found = filtered(at, 0)
                return found

            self.each(items, lambda item: self.inside(frame, turn, item), stops)
            return self.capture.values.pop(stopped)

        def filtered(at: int, passed: int) -> Any:
            tests = node.generators[at].ifs
            if passed < len(tests):
                later = functools.partial(filtered, at, passed + 1)
                return flow.branch(self.capture, self.test(tests[passed]), later, bool)
            if at + 1 < len(node.generators):
                return clause(at + 1, self.lazily(node.generators[at + 1].iter))
            found = self.inside(consumer, visit, self.visit(element))
            return found if stops else False

        clause(0, first)
        frame.forget()

    def _ListComp(self, node: ast.ListComp) -> list[Any]:
        first, new = self.lazily(node.generators[0].iter), containers.new_list(self.capture, ())
        append = functools.partial(builtins.append, self.capture, new)
        self._comprehend(node, self.frame, first, node.elt, append, False)
        return new

    def _DictComp(self, node: ast.DictComp) -> Any:
        first, new = self.lazily(node.generators[0].iter), containers.built(self.capture, dict, {})
        pair = ast.copy_location(ast.Tuple([node.key, node.value], ast.Load()), node.key)
        self._comprehend(
            node, self.frame, first, pair, lambda x: objects.set_item(self, new, *x), False
        )
        return new


def _without_errors(method: Callable[..., Any], node: ast.AST) -> Any:
    """An error on examples says nothing of a real run, so it only ends the capture."""
    serial = next_serial()
    try:
        return method(node)
    except flow.Again:
        raise
    except Exception as error:
        forget_since(serial)
        first_line = str(error).partition("\n")[0]
        raise Uncapturable(f"it meets a {type(error).__name__}: {first_line}") from error
