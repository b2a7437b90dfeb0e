"""A region as C, with real loops and branches. It is one call in the graph around it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native import services
from gradrules.program.engines.native.arena import plan_arena, rounded_up
from gradrules.program.engines.native.c99 import literal
from gradrules.program.engines.native.graph import Buffer, GraphNode
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.engines.native.pairs import form_of
from gradrules.program.engines.native.runs import Address, RunLowering, run_text
from gradrules.program.engines.native.schedule import schedule
from gradrules.program.engines.native.splitting import split_complex
from gradrules.program.engines.native.symbols import Symbols
from gradrules.program.engines.native.templates import C_TYPES
from gradrules.program.ir import Block, Step, Var, guards_a_truth
from gradrules.program.region import (
    FLOAT,
    Affine,
    Cell,
    Compound,
    If,
    Loop,
    Pop,
    Push,
    Ref,
    Region,
    Stack,
    Steps,
    Store,
    Transfer,
    blocks_of,
    free_vars,
    region_of,
    size_of,
    walk,
    work_of,
)

_LOCAL = 64  # elements, up to which an array is a variable of the function
_FIRST_STACK = 1 << 16  # doubles, if it is not known how many there will be
_LARGEST_FIRST_STACK = 1 << 25
_PATIENCE = 30_000_000  # operations between two looks for Ctrl-C


class LoweringWithRegions(Lowering):
    def __init__(self, program: Block, symbols: Symbols | None = None) -> None:
        self.in_python: dict[Step, Region] = {}  # the steps that the C of regions asks Python for
        # The regions that share a stack must all be C, or none.
        sharing: dict[object, list[Step]] = defaultdict(list)
        for step in filter(region_of, program.steps):
            stacks = [var for var in (*step.inputs(), *step.outputs) if var.dtype.hasobject]
            sharing[stacks[0] if stacks else step].append(step)
        self._compiled = {s for each in sharing.values() if all(map(has_c, each)) for s in each}
        super().__init__(split_complex(program, self._compiled), symbols)

    def _lower(self, step: Step) -> None:
        if step in self._compiled:
            self.node_of.update(zip(step.outputs, _RegionText(self, step).results, strict=True))
            self._sole_name.update(step.outputs)
        else:
            super()._lower(step)


def has_c(step: Step) -> bool:
    """Whether all values of a step's region are of the kinds that kernels hold."""
    region: Any = region_of(step)
    values = [ref for ref in (*region.inputs, *region.outputs) if not ref.dtype.hasobject]
    for inner in walk(region.body):
        values += [inner.cell] if type(inner) is Store else inner.outputs
    return all(map(form_of, values))


def _doubles(value: Var | Cell | Buffer) -> int:
    return -(-size_of(value) * value.dtype.itemsize // 8)


def _most_pushed(steps: Steps, stack: Stack) -> float:
    """In doubles. A turn that pops all that it pushes leaves nothing for the next."""
    total = 0.0
    for step in steps:
        if type(step) is Push and step.channel.stack is stack:
            total += _doubles(step.args[0])
        elif inside := max((_most_pushed(block, stack) for block in blocks_of(step)), default=0):
            pops = any(type(s) is Pop and s.channel.stack is stack for s in walk([step]))
            if type(step) is Loop and not pops:
                inside *= math.inf if step.most is None else step.most
            total += inside
    return total


class _RegionText:
    """Every value is in an array, which for a scalar has one element."""

    def __init__(self, low: LoweringWithRegions, step: Step) -> None:
        region: Region = step.kwargs["region"]
        self._low, self._region = low, region
        self._is_exported = low.symbols is not None
        self._names: dict[object, str] = {}  # of Vars, cells, buffers and stacks
        self._heading: list[str] = []  # what is declared for the whole region
        self._operands: list[tuple[GraphNode, int | None]] = []
        self._handlers: list[services.Handler] = []
        self._scratch = self._shared = 0  # doubles: kept, and used by each run in its turn
        self._readers = Counter(var for each in walk(region.body) for var in set(each.inputs()))
        self._readers.update(ref for ref in region.outputs if type(ref) is Var)
        self._stacks: dict[Stack, int] = {}  # that it fills, with their first sizes
        self._calls_python, pointers = False, len(low.calls.pointers)
        for var, ref in zip(region.inputs, step.args, strict=True):
            self._take(
                var, low.node_of[ref] if var.dtype.hasobject else low.operand(ref, var.dtype)
            )
        body = self._block(region.body)
        ending = [line for i, ref in enumerate(region.outputs) for line in self._give(i, ref)]
        call = self._call([*body, *ending], step.keep)
        call.work = work_of(region.body)
        call.holds_gil = self._calls_python or any(p.needs_gil for p in low.calls.pointers)
        if len(low.calls.pointers) > pointers or "patience" in self._names:
            call.work += _PATIENCE  # it may run for any length of time

    def _call(self, body: list[str], keep: bool) -> g.CallNode:
        low, region = self._low, self._region
        if self._handlers:
            api = self._operand(low.operand(services.table_of(self._handlers)))
            self._heading.append(f"int64_t *api = {api};")
            low.calls.handlers += self._handlers
        count, filled = len(self._operands), {s.outside: n for s, n in self._stacks.items()}
        forms = [
            ((filled.get(ref, 1),), FLOAT) if ref.dtype.hasobject else (ref.shape, ref.dtype)
            for ref in region.outputs
        ]
        start = [f"{C_TYPES[dtype]} *out{i} = @{count + i};" for i, (_, dtype) in enumerate(forms)]
        if self._scratch + self._shared:
            start.append(f"double *kept = @{count + len(forms)};")
            start += [f"double *shared = kept + {self._scratch};"] * bool(self._shared)
            forms.append(((self._scratch + self._shared,), FLOAT))
        text = "\n".join(["{", *start, *self._heading, *body, "}"])
        nodes, offsets = [node for node, _ in self._operands], [at for _, at in self._operands]
        call = low.add(g.CallNode(nodes, offsets, text, None, keep))
        self.results = [low.add(g.ResultNode(shape, dtype, call)) for shape, dtype in forms]
        del self.results[len(region.outputs) :]
        return call

    def _name(self, key: object, prefix: str = "b") -> str:
        return self._names.setdefault(key, f"{prefix}{len(self._names)}")

    def _operand(self, node: GraphNode) -> str:
        self._operands.append(self._low.in_memory(node) if node.shape else (node, None))
        return f"@{len(self._operands) - 1}"

    def _take(self, key: Var | Buffer, node: GraphNode) -> None:
        """Make a node of the outer graph an operand, under the name of `key`."""
        kind, given = C_TYPES[node.dtype], self._operand(node)
        if node.shape:
            self._heading.append(f"{kind} *{self._name(key)} = {given};")
        else:
            self._heading.append(f"{kind} {self._name(key)}[1] = {{{given}}};")

    def _give(self, i: int, ref: Ref) -> Iterator[str]:
        """The lines that fill result i. A stack's first element is the address of its top."""
        if ref.dtype.hasobject:
            for stack in self._stacks:
                if stack.outside is ref:
                    yield f"memcpy(out{i}, &{self._names[stack]}, sizeof(double *));"
        elif ref.shape:
            yield f"memcpy(out{i}, {self._array(ref)}, {size_of(ref)} * sizeof *out{i});"
        else:
            yield f"out{i}[0] = {self._scalar(ref)};"

    def _scalar(self, ref: Ref) -> str:
        return f"{self._names[ref]}[0]" if type(ref) is Var else literal(np.asarray(ref).item())

    def _array(self, ref: Ref) -> str:
        if type(ref) is Var:
            return self._names[ref]
        buffer = Buffer(ref.shape, ref.dtype)
        self._take(buffer, self._low.operand(ref))
        return self._names[buffer]

    def _room(self, doubles: int) -> str:
        start, self._scratch = self._scratch, self._scratch + rounded_up(doubles, 8)
        return f"kept + {start}"

    def _declared(self, key: Var | Cell | Buffer) -> str:
        """The line that makes memory for a value."""
        kind, name = C_TYPES[key.dtype], self._name(key)
        if size_of(key) <= _LOCAL:
            # A cell may be copied before it is assigned. Clearing other arrays would only cost.
            is_cleared = type(key) is Cell or self._is_exported or not key.shape
            return f"{kind} {name}[{size_of(key)}]{' = {0}' * is_cleared};"
        return f"{kind} *{name} = ({kind} *)({self._room(_doubles(key))});"

    def _cell(self, cell: Cell) -> str:
        if cell not in self._names:
            self._heading.append(self._declared(cell))
        return self._names[cell]

    def _ask(self, handler: services.Handler, data: str = "0, 0") -> str:
        self._handlers.append(handler)
        return f"ask(api, {len(self._handlers) - 1}, {data})"

    def _stack(self, stack: Stack) -> str:
        """The name of its top. With `_start` and `_end` added, those of its bounds."""
        if stack in self._names:
            return self._names[stack]
        name, region = self._name(stack, "s"), self._region
        if stack.outside in region.inputs:
            self._heading.append(f"double *{name} = 0;")
            self._heading.append(f"memcpy(&{name}, {self._names[stack.outside]}, sizeof {name});")
            return name
        size = _most_pushed(region.body, stack)
        if self._is_exported and size == math.inf:
            size = max(2 * _FIRST_STACK, region.origin.runs.largest_stack // 2)
        elif size > _LARGEST_FIRST_STACK and not self._is_exported:
            size = _FIRST_STACK
        if stack.outside is None:
            home = self._room(int(size))
        else:
            self._stacks[stack] = int(size) + 1  # the first says where the top is
            home = f"out{[ref is stack.outside for ref in region.outputs].index(True)} + 1"
        self._heading.append(f"double *{name}_home = {home};")
        self._heading.append(f"double *{name}_start = {name}_home;")
        self._heading.append(f"double *{name} = {name}_start;")
        self._heading.append(f"double *{name}_end = {name}_start + {int(size)};")
        return name

    def _making_room(self, stack: Stack, doubles: int) -> Iterator[str]:
        top, region = self._stack(stack), self._region
        yield f"if ({top}_end - {top} < {doubles}) {{"
        if self._is_exported:
            yield from ("return 0;", "}")
            return
        start, used = f"{top}_start", f"{top} - {top}_start"
        request = f"(intptr_t){top}_home, (intptr_t){start}, {used}, {used} + {doubles}"
        yield f"int64_t v[] = {{{request}}}, *w = v;"
        yield f"if ({self._ask(services.growth(stack, region.origin), '&w, sizeof w')}) return 0;"
        yield f"{start} = (double *)v[1], {top} = {start} + v[2], {top}_end = {start} + v[3];"
        yield "}"

    def _block(self, steps: Steps) -> list[str]:
        lines: list[str] = []
        run: Steps = []
        made: set[Var] = set()
        for step in steps:
            stands_alone = isinstance(step, (Compound, Pop)) or guards_a_truth(step)
            # A run's addresses are computed before it, so none may depend on what it makes.
            if stands_alone or (
                isinstance(step, Transfer) and made & step.access.start.terms.keys()
            ):
                lines += self._run(run)
                run, made = [], set()
            if stands_alone:
                lines += self._statement(step)
            else:
                run.append(step)
                made.update(step.outputs)
        return [*lines, *self._run(run)]

    def _statement(self, step: Step) -> Iterator[str]:
        if type(step) is Loop:
            yield from self._loop(step)
        elif type(step) is If:
            yield from (f"if ({self._scalar(step.args[0])}) {{", *self._block(step.blocks[0]), "}")
            yield from ("else {", *self._block(step.blocks[1]), "}") if step.blocks[1] else ()
        elif type(step) is Pop:
            # Nothing is pushed onto a stack while a value that was popped from it is in use.
            (var,), top = step.outputs, self._stack(step.channel.stack)
            kind, name = C_TYPES[var.dtype], self._name(var)
            yield f"{top} -= {_doubles(var)};"
            if var.shape:
                yield f"{kind} *{name} = ({kind} *){top};"
            else:
                yield f"{kind} {name}[1] = {{*({kind} *){top}}};"
        else:
            failed = f"{'!' if step.args[1] else ''}{self._scalar(step.args[0])}"
            told = "" if self._is_exported else f"{self._ask(services.failure(step))}, "
            yield f"if ({failed}) return {told}(void *)0;"

    def _loop(self, loop: Loop) -> Iterator[str]:
        turn, (body,) = self._name(loop, "n"), loop.blocks
        tests = [] if loop.count is None else [f"{turn} < {self._scalar(loop.count)}"]
        tests += [] if loop.until is None else [f"!{self._cell(loop.until)}[0]"]
        yield f"int64_t {turn} = 0;"
        yield f"for (; {' && '.join(tests)}; {turn}++) {{"
        index = f"{self._scalar(loop.count)} - 1 - {turn}" if loop.backwards else turn
        yield f"int64_t {self._name(loop.index)}[1] = {{{index}}};"
        work = work_of(body)
        if not self._is_exported and (loop.most is None or loop.most * work > _PATIENCE / 16):
            if "patience" not in self._names:
                self._names["patience"] = self._ask(services.take_signals)
                self._heading.append(f"int64_t patience = {_PATIENCE};")
            yield f"if ((patience -= {work + 1}) < 0) {{"
            yield from (
                f"patience = {_PATIENCE};",
                f"if ({self._names['patience']}) return 0;",
                "}",
            )
        yield from (*self._block(body), "}")
        for var in loop.outputs:
            yield f"int64_t {self._name(var)}[1] = {{{turn}}};"

    def _run(self, steps: Steps) -> list[str]:
        if not steps:
            return []
        inside = Counter(var for step in steps for var in set(step.inputs()))
        results = [v for step in steps for v in step.outputs if self._readers[v] > inside[v]]
        # A value that is in a cell or on a stack may change, so what leaves the run is a copy.
        run = RunLowering(self._low, steps, list(free_vars(steps)), results)
        groups = schedule(run.nodes, run.results, True)
        before, after = self._pushing(steps)
        for var in results:
            buffer = run.node_of[var].buffer
            if (
                buffer.constant is None
                and buffer.var not in self._names
                and buffer not in self._names
            ):
                before.append(self._declared(buffer))
            self._names[var] = self._buffer(buffer, run, before)
        local: list[str] = []
        large: dict[Buffer, str] = {}

        def address(buffer: Buffer, offset: Affine) -> str:
            name = self._buffer(buffer, run, local, large)
            return name if offset == Affine() else f"{name} + ({offset.text(self._scalar)})"

        texts, uses = [], []
        for group in groups:
            if isinstance(node := group.nodes[0], g.PythonNode):
                texts.append(self._in_python(node.step, run, address))
            else:
                texts.append(run_text(group, address, self._is_exported))
            uses.append([buffer for buffer, name in large.items() if _mentions(texts[-1], name)])
        self._shared = max(self._shared, plan_arena(uses) // 8 + 1 if large else 0)
        for buffer, name in large.items():
            kind = C_TYPES[buffer.dtype]
            local.append(f"{kind} *{name} = ({kind} *)(shared + {buffer.offset // 8});")
        return [*before, "{", *local, *texts, "}", *after]

    def _pushing(self, steps: Steps) -> tuple[list[str], list[str]]:
        """The lines before and after a run, between which it may write above the tops."""
        sizes: Counter[Stack] = Counter()
        for step in steps:
            if type(step) is Push:
                stack, value = step.channel.stack, step.args[0]
                self._names[step] = (
                    f"({C_TYPES[value.dtype]} *)({self._stack(stack)} + {sizes[stack]})"
                )
                sizes[stack] += _doubles(value)
        before = [line for stack, n in sizes.items() for line in self._making_room(stack, n)]
        return before, [f"{self._names[stack]} += {n};" for stack, n in sizes.items()]

    def _buffer(self, buffer: Buffer, run: RunLowering, lines: list[str], large: Any = None) -> str:
        """A buffer's name. A new one is declared in `lines`, or else left to `large`."""
        if (home := run.homes.get(buffer)) is not None:
            return self._cell(home) if type(home) is Cell else self._names[home]
        for key in (buffer, buffer.var):
            if key in self._names:
                return self._names[key]
        if (constant := buffer.constant) is None:
            if size_of(buffer) <= _LOCAL:
                lines.append(self._declared(buffer))
            else:
                large[buffer] = self._name(buffer)
        elif (constant.size <= _LOCAL // 4 and constant.dtype.kind != "i") or (
            constant.size == 1 and not run.calls.has_addresses
        ):
            values = ", ".join(map(literal, constant.ravel().tolist()))
            lines.append(
                f"{C_TYPES[buffer.dtype]} {self._name(buffer)}[{constant.size}] = {{{values}}};"
            )
        else:
            self._take(buffer, self._low.operand(constant))
        return self._names[buffer]

    def _in_python(self, step: Step, run: RunLowering, address: Address) -> str:
        self._low.in_python[step] = self._region
        self._calls_python = True
        laid, places = [], []
        for var in (*(inputs := list(dict.fromkeys(step.inputs()))), *step.outputs):
            memory, offset, strides = g.as_window(run.node_of[var])
            if var.dtype.kind == "c":  # its node is interleaved
                strides = tuple(stride // 2 for stride in strides[:-1])
            laid.append(services.Laid(var, strides))
            places.append(address(memory.buffer, Affine() + offset))
        handler = services.calling(step, laid[: len(inputs)], laid[len(inputs) :])
        asked = self._ask(handler, f"v, {len(places)} * sizeof *v")
        return f"{{\nvoid *v[] = {{{', '.join(places) or 0}}};\nif ({asked}) return 0;\n}}"


def _mentions(text: str, name: str) -> bool:
    return any(name + end in text for end in (";", ",", " ", "}"))
