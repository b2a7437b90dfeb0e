"""Which C compiler to call, and with which options. It must be GCC or a Clang, such as Zig's."""

from __future__ import annotations

import functools
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess

from gradrules.errors import CompileError

# No -ffast-math, and no fused multiply-add: NaN, infinity and rounding must be NumPy's.
_ALWAYS = "-shared -fPIC -ffp-contract=off -fwrapv -fno-math-errno -fno-strict-aliasing".split()
_TUNED = "-fopenmp-simd -fno-trapping-math".split()
# Zig would otherwise add checks and debugging information.
_OF_CLANG = "-fno-sanitize=undefined -g0".split()


def find_compiler() -> list[str]:
    """The start of a command: $CC, else the system's compiler, else that of the ziglang wheel."""
    named = os.environ.get("CC", "").strip()
    name, *options = _words(named) or ["cc"]
    path = shutil.which(name) if named else _of_system()
    if path is not None:
        return [path, *options]
    if not named and (zig := find_zig()):
        return zig
    remedy = "Correct or unset $CC" if named else "Install one, or run pip install ziglang"
    raise CompileError(
        f'the C compiler {name!r} was not found. {remedy}, or pass engine="numpy" to prepare.'
    )


def find_zig() -> list[str] | None:
    spec = importlib.util.find_spec("ziglang")
    for folder in (spec and spec.submodule_search_locations) or ():
        name = "zig.exe" if platform.system() == "Windows" else "zig"
        if path := shutil.which(os.path.join(folder, name)):
            return [path, "cc"]
    return None


def _words(command: str) -> list[str]:
    if shutil.which(command):  # a path, perhaps with spaces
        return [command]
    reader = shlex.shlex(command, posix=True)
    reader.whitespace_split, reader.commenters = True, ""
    if platform.system() == "Windows":
        reader.escape = ""
    try:
        return list(reader)
    except ValueError:  # an unclosed quotation mark
        return [command]


def _of_system() -> str | None:
    if platform.system() == "Windows":
        # Its Clang usually targets MSVC, which exports nothing. And `which` looks in the current
        # folder, which anyone may have filled.
        return next(filter(os.path.isabs, (shutil.which(x) or "" for x in ("cc", "gcc"))), None)
    for path in filter(None, map(shutil.which, ("cc", "gcc", "clang"))):
        # Without the developer tools, what macOS has there only offers to install them.
        may_be_stub = platform.system() == "Darwin" and path.startswith("/usr/bin/")
        if not may_be_stub or output_of("/usr/bin/xcode-select", "--print-path"):
            return path
    return None


def options_of(is_clang: bool, runs_once: bool) -> list[list[str]]:
    """Sets of options to try, best first. Each is to follow the name of the source file."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    level = "-O2" if not runs_once else "-O1" if is_clang else "-Og"
    always = [*_ALWAYS, level, *(_OF_CLANG if is_clang else ()), "-lm"]
    tuned = list(_TUNED)
    # Kernels' vectors should be as wide as those of the block functions.
    native = ["-march=native", "-mprefer-vector-width=512"] if is_x86 else ["-mcpu=native"]
    if is_x86 and not is_clang:
        tuned.append("-mno-red-zone")  # GCC 12 can misalign a reduction's vectors there, and crash
    if platform.system() != "Windows":
        always.append("-pthread")
    elif not is_clang:
        always.append("-static")  # Python does not look along $PATH for MinGW's own libraries
        native.append("-Wa,-muse-unaligned-vector-move")  # GCC aligns that stack to only 16 bytes
    return [[*always, *tuned, *native], [*always, *tuned], always]


def is_clang(compiler: list[str]) -> bool:
    return "clang" in output_of(*compiler, "--version")


@functools.cache
def output_of(*command: str) -> str:
    """Nothing if it fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError:
        return ""
    return "" if done.returncode else done.stdout
