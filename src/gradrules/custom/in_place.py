"""Whether a function's source looks as if it wrote into one of its arguments."""

import ast
import inspect
import textwrap
from types import FunctionType

from gradrules.core.ownership import has_users_code

_WRITING_MODULES = {"blas", "lapack"}


def writes_in_place(f: FunctionType) -> bool:
    """It may err either way, so it only decides whether a trial is worth its cost."""
    if not has_users_code(f):
        return False
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(f.__code__)))
    except (OSError, SyntaxError):
        return False
    code = f.__code__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if any(type(f.__globals__.get(name)).__name__ == "fortran" for name in code.co_names):
        return True

    def is_parameter(node: ast.expr) -> bool:
        while isinstance(node, ast.Subscript | ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id in parameters

    def writes(node: ast.AST) -> bool:
        match node:
            case ast.AugAssign(target=target) | ast.Subscript(value=target, ctx=ast.Store()):
                return is_parameter(target)
            case ast.keyword(arg=str(name), value=value):
                return name.startswith("overwrite") or (name == "out" and is_parameter(value))
        return False

    return not _WRITING_MODULES.isdisjoint(code.co_names) or any(map(writes, ast.walk(tree)))
