"""What code does within a tolerance, where a long enough series does no harm."""

import ast
import math
import re
from collections.abc import Sequence

from gradrules.traces.purposes.syntax import Statements, called, is_check, is_report, operands

Degrees = dict[str, float]  # in the tested value, by the text of an expression

_LENGTHS = {"abs", "absolute", "fabs", "norm", "sqrt", "hypot"}
_SIZES = _LENGTHS | {"sum", "max", "amax", "square"}
_PRODUCTS = {"dot", "vdot", "inner", "outer", "cross", "matmul", "multiply"}
_OF_FORM = re.compile(r".*_like|len|shape|ndim|size|dtype")
_ENDLESS = re.compile(r".*(series|taylor|poly).*|exp|expm1|log1p|sinh?|cosh?|tanh?")


class Tolerance:
    """An ordering, read as `size < tolerance`, and the choices that are made by it."""

    def __init__(
        self, test: ast.Compare, before: Statements, onwards: Statements, in_loop: bool
    ) -> None:
        size = test.comparators[0] if len(test.ops) > 1 or _is_bound(test.left) else test.left
        is_less = isinstance(test.ops[0], (ast.Lt, ast.LtE))
        # Whether an expression is true within the band, or outside it.
        self._sides = {ast.unparse(test): len(test.ops) > 1 or is_less == (size is test.left)}
        self._in_loop = in_loop
        self.degree, self.is_reduced, self.is_mask = 0.0, False, False
        self._roots = _roots(size)
        for node in reversed(before):  # angle = norm(w)
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in self._roots:
                self._roots |= _roots(node.value)
                size = node.value if ast.unparse(node.targets[0]) == ast.unparse(size) else size
        self.is_of_length = called(size) in _LENGTHS
        self._degrees: Degrees = {}
        self._run(before, self._degrees)
        for i, node in enumerate(onwards):
            for part in ast.walk(node):
                self._visit(part, onwards[i + 1 :] if part is node else [])
            self._run([node], self._degrees)

    def _side(self, node: ast.AST) -> bool | None:
        if isinstance(node, (ast.Name, ast.Compare)):
            return self._sides.get(ast.unparse(node))
        if isinstance(node, ast.UnaryOp):
            return None if (side := self._side(node.operand)) is None else not side
        parts: Sequence[ast.AST] = ()
        if isinstance(node, ast.BoolOp) or isinstance(getattr(node, "op", None), ast.BitAnd):
            parts = list(ast.iter_child_nodes(node))
        elif isinstance(node, ast.Call) and called(node) in ("any", "all"):
            parts = operands(node)
        return next((side for side in map(self._side, parts) if side is not None), None)

    def _visit(self, node: ast.AST, after: Statements) -> None:
        """Note what a choice takes within the band."""
        taken: Sequence[ast.AST] = ()
        if isinstance(node, ast.Assign):
            target = node.targets[0]
            if (side := self._side(node.value)) is not None:
                self._sides[ast.unparse(target)] = side
            elif (
                isinstance(target, ast.Subscript) and (side := self._side(target.slice)) is not None
            ):
                taken, self.is_mask = [node.value if side else target.value], True
        elif isinstance(node, ast.Call) and called(node) == "where" and len(node.args) == 3:
            if (side := self._side(node.args[0])) is not None:
                taken, self.is_mask = [node.args[1 if side else 2]], True
        elif isinstance(node, ast.Call) and (side := self._side(node)) is not None:
            self.is_reduced |= side == (called(node) == "all")
        elif isinstance(node, ast.IfExp) and (side := self._side(node.test)) is not None:
            taken = [node.body if side else node.orelse]
        elif isinstance(node, ast.If) and (side := self._side(node.test)) is not None:
            leaves = isinstance(node.body[-1], ast.Return)
            taken = node.body if side else node.orelse or (after if leaves else _targets(node.body))
            if self._in_loop and taken and isinstance(taken[-1], (ast.Return, ast.Break)):
                taken = ()  # the end of a search
        self.degree = max(self.degree, self._run(taken, dict(self._degrees)))

    def _run(self, nodes: Sequence[ast.AST], degrees: Degrees) -> float:
        """The highest degree that some code computes. Its variables are noted in `degrees`."""
        highest = 0.0
        for node in nodes:
            if isinstance(node, ast.stmt) and (is_check(node) or is_report(node)):
                continue
            value = getattr(node, "value", None) if isinstance(node, ast.stmt) else node
            highest = max(highest, degree := 0 if value is None else self._degree(value, degrees))
            for target in node.targets if isinstance(node, ast.Assign) else ():
                for name in target.elts if isinstance(target, ast.Tuple) else [target]:
                    degrees[ast.unparse(name)] = degree
        return highest

    def _degree(self, node: ast.AST, degrees: Degrees) -> float:
        if not isinstance(node, ast.expr) or isinstance(node, ast.Compare):
            return 0
        text = ast.unparse(node)
        if text in self._roots or text in degrees:
            return max(text in self._roots, degrees.get(text, 0))
        if _OF_FORM.fullmatch(name := called(node) or getattr(node, "attr", "")):
            return 0
        parts = operands(node) if isinstance(node, ast.Call) else list(ast.iter_child_nodes(node))
        each = [self._degree(part, degrees) for part in parts]
        if not any(each):
            return 0
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow):
            power = getattr(node.right, "value", None)
            return each[0] * power if isinstance(power, (int, float)) else math.inf
        if name in _PRODUCTS or isinstance(getattr(node, "op", None), (ast.Mult, ast.MatMult)):
            return (
                0 if any(isinstance(x, ast.Constant) and not x.value for x in parts) else sum(each)
            )
        if name in ("sqrt", "square"):
            return max(each) * (0.5 if name == "sqrt" else 2)
        return math.inf if _ENDLESS.fullmatch(name) else max(each)


def _targets(block: Statements) -> list[ast.expr]:
    return [target for node in block if isinstance(node, ast.Assign) for target in node.targets]


def _is_bound(node: ast.expr) -> bool:
    is_literal = isinstance(getattr(node, "operand", node), ast.Constant)
    return is_literal or bool(re.fullmatch(r"-?[\w.]*(tol|eps)\w*", ast.unparse(node).lower()))


def _roots(size: ast.expr) -> set[str]:
    """The texts of what is small if a size is: `u` for `abs(u)`, `u @ u` or `sqrt(sum(u**2))`."""
    if isinstance(size, ast.Call) and called(size) in _SIZES | _PRODUCTS and operands(size):
        return _roots(operands(size)[0])
    if isinstance(size, ast.BinOp):
        left, right = ast.unparse(size.left), ast.unparse(size.right)
        if isinstance(size.op, ast.Pow) or left == right:
            return _roots(size.left)
        factors = [x for x in (size.left, size.right) if not isinstance(x, ast.Constant)]
        if isinstance(size.op, (ast.Mult, ast.Div)) and len(factors) == 1:
            return {ast.unparse(size)} | _roots(factors[0])
        if isinstance(size.op, ast.Sub):
            return {ast.unparse(size), ast.unparse(ast.BinOp(size.right, size.op, size.left))}
        terms = _roots(size.left) | _roots(size.right)
        if isinstance(size.op, ast.Add) and not terms & {left, right}:  # a sum of sizes
            return terms
    return {ast.unparse(size)}
