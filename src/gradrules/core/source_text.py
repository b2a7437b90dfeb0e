"""Finding the text that some code was compiled from."""

import linecache
from collections.abc import Callable
from types import CodeType
from typing import Any

# Recent Pythons keep what is typed at the prompt or given to `-c` by its code, not by a file name.
_typed_lines: Callable[[CodeType], list[str]]
_typed_lines = getattr(linecache, "_getlines_from_code", lambda code: [])


def source_lines(code: CodeType, module_globals: dict[str, Any] | None = None) -> list[str]:
    """All the lines of its file, cell or input. There are none if Python has not kept them."""
    return linecache.getlines(code.co_filename, module_globals) or _typed_lines(code)
