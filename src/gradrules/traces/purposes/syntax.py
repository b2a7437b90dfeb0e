"""Small questions about syntax, for the other modules here."""

import ast

Statements = list[ast.stmt]

_COUNTS = {"sum", "mean", "count_nonzero"}
_REPORTS = {"print", "debug", "info", "warn", "warning"}


def called(node: ast.AST) -> str:
    """The last name of the function, if this is a call."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", None) or getattr(function, "attr", "")


def operands(call: ast.Call) -> list[ast.expr]:
    """Its arguments, and then the object of a method or the module of a function."""
    return [*call.args, *([call.func.value] if isinstance(call.func, ast.Attribute) else [])]


def is_check(node: ast.AST) -> bool:
    refuses = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise)
    return refuses or isinstance(node, ast.Assert)


def is_report(node: ast.stmt) -> bool:
    """Whether this is `print(...)` or the like, or `history.append(np.sum(w != 0))`."""
    if not isinstance(node, ast.Expr) or not isinstance(call := node.value, ast.Call):
        return False
    if called(call) != "append":
        return called(call) in _REPORTS
    count = call.args[0] if call.args else None
    while isinstance(count, ast.Call) and called(count) in ("int", "float") and count.args:
        count = count.args[0]
    if not isinstance(count, ast.Call) or called(count) not in _COUNTS:
        return False
    return called(count) == "count_nonzero" or ast.Compare in map(type, operands(count))
