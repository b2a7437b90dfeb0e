"""Lowering calls by pointer: of compiled primitives, and of ufuncs that have no template."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gradrules.core.pointers.finding import pointer_to
from gradrules.core.pointers.pointer import NoPointer, Pointer, PointerCall
from gradrules.core.values import DType
from gradrules.errors import name_of
from gradrules.program.engines.native import call_text as text
from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native import services
from gradrules.program.engines.native.array_loops import lower_complex_ufunc
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.symbols import Symbols
from gradrules.program.engines.native.templates import C_TYPES, Unsupported, is_native, promoted_as
from gradrules.program.ir import Step, Var

if TYPE_CHECKING:
    from gradrules.program.engines.native.lower import Lowering

_INT, _FLOAT = np.dtype(np.int64), np.dtype(float)
_OTHER_TYPES = "kernels hold only non-empty arrays of float64, float32, int64 and bool"


def _kinds(args: Sequence[Any]) -> list[Any]:
    if not all(type(arg) in (float, int, bool, complex) or hasattr(arg, "dtype") for arg in args):
        raise Unsupported
    return [promoted_as(arg) for arg in args]


class Calls:
    def __init__(self, lowering: Lowering, symbols: Symbols | None, outer: Calls | None) -> None:
        self._low, self._symbols = lowering, symbols
        self.pointers: dict[Pointer, list[int]] = {}  # with their addresses; a replay keeps them
        self.declined: dict[Step, str] = {}  # and why
        self.handlers: list[services.Handler] = []  # which must live as long as the code
        self._made: Counter[str] = Counter()
        self._loops: dict[tuple[object, ...], Pointer] = {}
        self._spare: dict[tuple[object, ...], GraphNode] = {}  # outputs that no step has taken yet
        self._may_have_raised = False
        self.has_addresses = False  # among the constants
        if outer is not None:  # what is said of the calls, and kept for them, is for the whole
            self.pointers, self.declined, self._made = outer.pointers, outer.declined, outer._made
            self.handlers = outer.handlers
            self._may_have_raised = any(pointer.convention == "loop" for pointer in outer.pointers)

    def lower(self, step: Step) -> Sequence[GraphNode] | None:
        """The nodes of a step's outputs, or None if it stays a Python call."""
        try:
            if type(step.pointer) is PointerCall:
                given = [*step.args, *step.kwargs.values()]
                args = [x if at is None else given[at] for at, x in step.pointer.sources]
                return self._call(step, step.pointer.pointer, args, step.outputs)
            if type(step.pointer) is str:
                raise NoPointer(step.pointer)
            if type(step.op) is np.ufunc and not step.kwargs and step.op.signature is None:
                if any(var.dtype.kind == "c" for var in (*step.outputs, *step.inputs())):
                    return lower_complex_ufunc(self._low, step, _kinds(step.args))
                return self._call(step, self._loop(step.op, step.args), step.args, step.outputs)
        except (NoPointer, Unsupported) as reason:
            self.declined[step] = str(reason) or _OTHER_TYPES
        return None

    def ufunc(self, step: Step, ufunc: np.ufunc, *given: object, index: int = 0) -> GraphNode:
        """For a `lower`: an output of a ufunc of nodes, or of the step's arguments.

        Steps that want its other outputs share the call.
        """
        args = [self._named(x) if isinstance(x, GraphNode) else x for x in given]
        key = (ufunc, *[arg if type(arg) is Var else id(arg) for arg in args])
        if (*key, index) not in self._spare:
            try:
                pointer = self._loop(ufunc, args)
                outputs = [Var(step.outputs[0].shape, dtype, True) for dtype in pointer.results]
                nodes = self._call(step, pointer, args, outputs)
            except NoPointer as reason:
                self.declined[step] = str(reason)
                raise Unsupported from None
            self._spare.update({(*key, i): node for i, node in enumerate(nodes)})
        return self._spare.pop((*key, index))

    def library(
        self,
        step: Step,
        operands: Sequence[tuple[GraphNode, int | None]],
        template: str,
        code: Pointer | int,
    ) -> g.CallNode:
        """For a `lower`: C that calls an inner loop, or an address in a library that stays loaded.

        The addresses follow the operands. A step that is kept may fail, so its call is kept too.
        """
        self._made[step.name] += 1
        if isinstance(code, int):
            return self._add(operands, [code], template, None, step.keep)
        self._may_have_raised = True
        addresses = self.pointers.setdefault(code, text.addresses(code))
        return self._add(operands, addresses, template, code, step.keep)

    def or_in_python(self, step: Step, usual: GraphNode, is_right: GraphNode) -> GraphNode:
        """For a `lower` whose formula fails in rare cases, for which the step is then called."""
        low, (given,), (out,) = self._low, step.inputs(), step.outputs
        laid = [[services.Laid(var, g.contiguous_strides(var.shape))] for var in (given, out)]
        self.handlers.append(handler := services.calling(step, *laid))
        arrays = usual, low.operand(given), low.operand(services.table_of([handler]))
        template = (
            f"if (@3) memcpy(@4, @0, {math.prod(out.shape)} * sizeof *@4);\n"
            "else if (ask(@2, 0, (void *[]){@1, @4}, 2 * sizeof(void *))) return 0;"
        )
        call = self._add([*map(low.in_memory, arrays), (is_right, None)], [], template, None, False)
        return low.add(g.ResultNode(out.shape, out.dtype, call))

    def _named(self, node: GraphNode) -> Var:
        self._low.node_of[var := Var(node.shape, node.dtype, True)] = node
        return var

    def describe(self) -> list[str]:
        made = [name if n == 1 else f"{name} ({n}x)" for name, n in self._made.most_common()]
        reasons = [
            f"not by pointer: {step.name}, since {why}"
            for step, why in self.declined.items()
            if step.pointer is not None
        ]
        return [*([f"by pointer: {', '.join(made)}"] if made else []), *dict.fromkeys(reasons)]

    def _loop(self, ufunc: np.ufunc, args: Sequence[Any]) -> Pointer:
        kinds = _kinds(args)
        key = (ufunc, *map(repr, kinds))
        if key not in self._loops:
            self._loops[key] = pointer_to(ufunc, kinds)
        return self._loops[key]

    def _call(
        self, step: Step, pointer: Pointer, args: Sequence[Any], outputs: Sequence[Var]
    ) -> list[GraphNode]:
        low, is_loop = self._low, pointer.convention == "loop"
        # A loop writes its own types, and any other function's results are converted.
        dtypes = pointer.results if is_loop else [var.dtype for var in outputs]
        if len(outputs) != len(pointer.results) or not all(map(is_native, outputs)):
            raise Unsupported
        if not all(dtype in C_TYPES for dtype in dtypes):
            raise Unsupported
        shape = outputs[0].shape if outputs else ()
        example = step.pointer.example if type(step.pointer) is PointerCall else []
        symbol = None if self._symbols is None else self._symbols.declare(pointer, example)
        operands = [
            self._laid_out(self._operand(arg, dtype, is_loop), shape)
            for arg, dtype in zip(args, pointer.parameters, strict=True)
        ]
        arguments = [text.CallOperand(node.dtype, at is not None) for node, at in operands]
        template = text.call_text(pointer, arguments, math.prod(shape), symbol)
        if step.pointer is not None and self._may_have_raised:
            self._add((), text.STOP_ON_ERROR_ADDRESSES, text.STOP_ON_ERROR, None, True)
            self._may_have_raised = False
        self._may_have_raised |= is_loop
        addresses = self.pointers.setdefault(pointer, [] if symbol else text.addresses(pointer))
        call = self._add(operands, addresses, template, pointer, step.keep)
        self._made[name_of(pointer.call) if step.pointer is None else step.name] += 1
        results = [low.add(g.ResultNode(shape, dtype, call)) for dtype in dtypes]
        return [
            node if node.dtype == var.dtype else low.map("{0}", var.dtype, node)
            for node, var in zip(results, outputs, strict=True)
        ]

    def _add(
        self,
        operands: Sequence[tuple[GraphNode, int | None]],
        addresses: Iterable[int],
        template: str,
        pointer: Pointer | None,
        has_effects: bool,
    ) -> g.CallNode:
        self.has_addresses = True
        operands = [*operands, *[(self._low.operand(each, _INT), None) for each in addresses]]
        inputs, offsets = [node for node, _ in operands], [at for _, at in operands]
        return self._low.add(g.CallNode(inputs, offsets, template, pointer, has_effects))

    def _operand(self, ref: Any, parameter: DType, is_loop: bool) -> GraphNode:
        """C converts a value as it passes it. A loop reads arrays as they are."""
        if type(ref) is int and abs(ref) >= 2**63:
            raise Unsupported
        if is_loop and (parameter in C_TYPES or type(ref) is not int):
            return self._low.operand(ref, parameter)
        if type(ref) is not Var and (dtype := np.asarray(ref).dtype) not in C_TYPES:
            widest = _FLOAT if dtype.kind == "f" else _INT
            return self._low.operand(ref, widest if np.can_cast(dtype, widest) else dtype)
        return self._low.operand(ref)

    def _laid_out(self, node: GraphNode, shape: tuple[int, ...]) -> tuple[GraphNode, int | None]:
        """As a scalar, or as contiguous memory and an offset."""
        low, strides = self._low, g.as_window(node)[2]
        if all(n == 1 or not stride for n, stride in zip(node.shape, strides, strict=True)):
            return low.view(node, (), ((-1, 0, 0),) * len(node.shape)), None
        return low.in_memory(low.broadcast(node, shape))
