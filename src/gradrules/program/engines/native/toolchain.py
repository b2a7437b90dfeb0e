"""Building C into a loaded library, through a cache on disk that belongs to one user."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import stat
import subprocess
import tempfile
import time
from pathlib import Path

from gradrules.errors import CompileError, Notice, user_site

# No -ffast-math, and no fused multiply-add: NaN, infinity and rounding must be NumPy's.
_ALWAYS = "-shared -fPIC -ffp-contract=off -fwrapv -fno-math-errno -fno-strict-aliasing".split()
_TUNED = "-march=native -fopenmp-simd -fno-trapping-math".split()
if platform.machine() in ("x86_64", "AMD64"):
    _TUNED.append("-mno-red-zone")  # GCC 12 can misalign a reduction's vectors there, and crash
    _TUNED.append("-mprefer-vector-width=512")  # as wide as those of the block functions
# GCC merges a sine and a cosine into a call that has no vector version.
_VECTOR = ["-DVECTOR_MATH", *(f"-fno-builtin-{name}" for name in ("sin", "cos", "sinf", "cosf"))]
# (flags, libraries), best first.
_ATTEMPTS = [([*_TUNED, *_VECTOR], ["-lmvec", "-lm"]), (_TUNED, ["-lm"]), ([], ["-lm"])]
_MAX_CACHE_BYTES = 256 << 20
_DIGEST_BYTES = 32
_DRAFT_PREFIX = ".gradrules-draft-"
_ABANDONED_SECONDS = 3600

_loaded: dict[str, ctypes.PyDLL] = {}


def load(source: str, runs_once: bool = False) -> ctypes.PyDLL:
    """Code that `runs_once`, and not for long, is built several times as quickly."""
    compiler = _find_compiler()
    command = [*compiler, *_ALWAYS, "-Og" if runs_once else "-O2"]
    recipe = (source, command, os.stat(compiler[0]).st_mtime_ns, _ATTEMPTS, _processor())
    key = hashlib.sha256(repr(recipe).encode()).hexdigest()
    if key not in _loaded:
        folder = _cache_folder()
        cached = None if folder is None else _open(folder / f"{key}.so")
        _loaded[key] = cached or _build(source, command, folder, f"{key}.so")
    return _loaded[key]


def _find_compiler() -> list[str]:
    try:
        name, *options = shlex.split(os.environ.get("CC", "")) or ["cc"]
    except ValueError:  # an unclosed quotation mark, which may be part of a file's name
        name, options = os.environ["CC"], []
    path = shutil.which(name)
    if path is None:
        raise CompileError(
            f"the C compiler {name!r} was not found. Install one or name it in $CC, or pass "
            'engine="numpy" to prepare.'
        )
    return [path, *options]


@functools.cache
def _processor() -> str:
    """Code built with -march=native must not run on a machine that only shares the home folder."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return f"{platform.machine()} {platform.libc_ver()} {line}"
    return f"{platform.machine()} {platform.node()}"


def _cache_folder() -> Path | None:
    """None, with a warning, unless the folder can be had and no other user can put code into it."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gradrules")
    folder = Path(os.environ.get("GRADRULES_CACHE_DIR") or default)
    try:
        folder = folder.expanduser().resolve()
        for part in (*reversed(folder.parents), folder):
            if not (_is_private if part == folder else _protects_contents)(_made(part)):
                raise PermissionError(f"the group or another user can write to {part}")
    except (OSError, RuntimeError, AttributeError) as error:  # no home; no user ids on Windows
        _warn_of_cache(folder, str(error))
        return None
    return folder


@functools.cache  # once in a process
def _warn_of_cache(folder: Path, reason: str) -> None:
    message = (
        f"the cache folder {folder} is ignored ({reason}), so each process compiles again. Set "
        "$GRADRULES_CACHE_DIR to a folder of your own, or run chmod go-w on one that is shared."
    )
    Notice(message, user_site(), RuntimeWarning).issue()


def _made(folder: Path) -> os.stat_result:
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder.lstat()  # a link put here since `resolve` counts as anybody's to write


def _protects_contents(status: os.stat_result) -> bool:
    """Whoever can write a parent can swap the cache for another, unless it is sticky like /tmp."""
    is_closed = not status.st_mode & 0o022 or bool(status.st_mode & stat.S_ISVTX)
    return is_closed and status.st_uid in (0, os.geteuid())


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _open(path: Path) -> ctypes.PyDLL | None:
    """A cached library ends with its own hash, since loading a damaged one would crash."""
    with contextlib.suppress(OSError):
        contents = path.read_bytes()
        code, digest = contents[:-_DIGEST_BYTES], contents[-_DIGEST_BYTES:]
        if _is_private(path.lstat()) and hashlib.sha256(code).digest() == digest:
            with contextlib.suppress(OSError):
                os.utime(path)
            return ctypes.PyDLL(str(path))
    return None


def _build(source: str, compiler: list[str], folder: Path | None, name: str) -> ctypes.PyDLL:
    problem = ""
    try:
        with tempfile.TemporaryDirectory(prefix="gradrules-") as work:
            c_file, library = Path(work, "kernels.c"), Path(work, name)
            c_file.write_text(source)
            for flags, libraries in _ATTEMPTS:
                command = [*compiler, *flags, str(c_file), "-o", str(library), *libraries]
                done = subprocess.run(command, capture_output=True, text=True, errors="replace")
                problem = done.stderr.strip()[-600:] or f"exit status {done.returncode}"
                if done.returncode == 0:
                    # The cache comes first, since a temporary folder may forbid running code.
                    cached = None if folder is None else _keep(library, folder / name)
                    try:
                        return cached or ctypes.PyDLL(str(library))
                    except OSError as error:
                        problem = str(error)
    except OSError as error:
        problem = str(error)
    raise CompileError(
        f"{compiler[0]} could not build the kernels ({problem}). Set $CC to a working C compiler "
        'and $TMPDIR to a folder with room, or pass engine="numpy" to prepare.'
    )


def _keep(library: Path, path: Path) -> ctypes.PyDLL | None:
    """Put a library into the cache in one step."""
    code = library.read_bytes()
    try:
        with tempfile.TemporaryDirectory(prefix=_DRAFT_PREFIX, dir=path.parent) as work:
            draft = Path(work, path.name)
            draft.write_bytes(code + hashlib.sha256(code).digest())
            draft.chmod(0o600)
            draft.replace(path)
    except OSError as error:
        _warn_of_cache(path.parent, f"for new code: {error.strerror}")
    _trim(path)
    return _open(path)


def _trim(newest: Path) -> None:
    """Drop the least recently used libraries, and the drafts of processes that were killed."""
    total = 0
    for status, file in _newest_first(newest.parent, "[0-9a-f]" * 64 + ".so"):
        total += status.st_size
        if total > _MAX_CACHE_BYTES and file != newest:
            with contextlib.suppress(OSError):
                file.unlink()
    for status, draft in _newest_first(newest.parent, _DRAFT_PREFIX + "*"):
        if time.time() - status.st_mtime > _ABANDONED_SECONDS:
            shutil.rmtree(draft, ignore_errors=True)


def _newest_first(folder: Path, pattern: str) -> list[tuple[os.stat_result, Path]]:
    found = []
    with contextlib.suppress(OSError):
        for file in folder.glob(pattern):
            with contextlib.suppress(OSError):  # another process may be trimming too
                found.append((file.lstat(), file))
    return sorted(found, key=lambda pair: -pair[0].st_mtime)
