"""Building C into a loaded library, through a cache on disk that belongs to one user."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shutil
import stat
import subprocess
import tempfile
import time
from pathlib import Path

from gradrules.callstack import user_site
from gradrules.errors import CompileError, Notice
from gradrules.program.engines.native import compilers

_MAX_CACHE_BYTES = 256 << 20
_DIGITS = 32  # a library's name is a hash of its recipe, then one of its contents
_SUFFIXES = {"Windows": ".dll", "Darwin": ".dylib"}
_DRAFT_PREFIX = ".gradrules-draft-"
_ABANDONED_SECONDS = 3600

_loaded: dict[str, ctypes.PyDLL] = {}


def load(source: str, runs_once: bool = False) -> ctypes.PyDLL:
    """Code that `runs_once`, and not for long, is built several times as quickly."""
    compiler = compilers.find_compiler()
    options = [compilers.options_of(is_clang, runs_once) for is_clang in (False, True)]
    recipe = (source, compiler, os.stat(compiler[0]).st_mtime_ns, options, _processor())
    key = _hash(repr(recipe).encode())
    if key not in _loaded:
        folder = _cache_folder()
        cached = None if folder is None else _open(folder, key)
        _loaded[key] = cached or _build(source, compiler, runs_once, folder, key)
    return _loaded[key]


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGITS]


def _suffix() -> str:
    return _SUFFIXES.get(platform.system(), ".so")


@functools.cache
def _processor() -> str:
    """Code built with -march=native must not run on a machine that only shares the home folder."""
    if platform.system() == "Darwin":  # whose host name changes with the network
        if brand := compilers.output_of("/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"):
            return f"{platform.machine()} {brand}"
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return f"{platform.machine()} {platform.libc_ver()} {line}"
    return f"{platform.machine()} {platform.processor()} {platform.node()}"


def _cache_folder() -> Path | None:
    """None, with a warning, unless the folder can be had and no other user can put code into it."""
    folder = Path(os.environ.get("GRADRULES_CACHE_DIR") or Path(_usual_caches(), "gradrules"))
    try:
        folder = folder.expanduser().resolve()
        if platform.system() == "Windows":
            # It has access lists instead of modes. By default they keep others out of a profile.
            if not folder.is_relative_to(profile := Path.home().resolve()):
                raise PermissionError(f"outside {profile}, another user may be able to write")
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            return folder
        for part in (*reversed(folder.parents), folder):
            if not (_is_private if part == folder else _protects_contents)(_made(part)):
                raise PermissionError(f"the group or another user can write to {part}")
    except (OSError, RuntimeError) as error:  # the second if there is no home
        _warn_of_cache(folder, str(error))
        return None
    return folder


def _usual_caches() -> str:
    if platform.system() == "Windows":
        return os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    usual = "~/Library/Caches" if platform.system() == "Darwin" else "~/.cache"
    return os.environ.get("XDG_CACHE_HOME") or usual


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
    if platform.system() == "Windows":  # there a file is as private as its folder
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _open(folder: Path, key: str) -> ctypes.PyDLL | None:
    """Loading a damaged library would crash, so its hash is checked.

    That is in the name, since macOS refuses a library with anything after its signature.
    """
    for _, path in _newest_first(folder, f"{key}*"):
        with contextlib.suppress(OSError):
            if _is_private(path.lstat()) and path.stem == key + _hash(path.read_bytes()):
                with contextlib.suppress(OSError):
                    os.utime(path)
                return ctypes.PyDLL(str(path))
    return None


def _build(
    source: str, compiler: list[str], runs_once: bool, folder: Path | None, key: str
) -> ctypes.PyDLL:
    problem = ""
    try:
        # Windows cannot delete a library that is loaded.
        with tempfile.TemporaryDirectory(prefix="gradrules-", ignore_cleanup_errors=True) as work:
            c_file, library = Path(work, "kernels.c"), Path(work, key + _suffix())
            c_file.write_text(source)
            for options in compilers.options_of(compilers.is_clang(compiler), runs_once):
                command = [*compiler, str(c_file), *options, "-o", str(library)]
                done = subprocess.run(command, capture_output=True, text=True, errors="replace")
                problem = done.stderr.strip()[-600:] or f"exit status {done.returncode}"
                if done.returncode == 0:
                    # The cache comes first, since a temporary folder may forbid running code.
                    cached = None if folder is None else _keep(library, folder, key)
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


def _keep(library: Path, folder: Path, key: str) -> ctypes.PyDLL | None:
    """Put a library into the cache in one step."""
    code, problem = library.read_bytes(), None
    path = folder / f"{key}{_hash(code)}{library.suffix}"
    try:
        with tempfile.TemporaryDirectory(prefix=_DRAFT_PREFIX, dir=folder) as work:
            draft = Path(work, "draft")
            draft.write_bytes(code)
            draft.chmod(0o600)
            draft.replace(path)
    except OSError as error:  # on Windows, also if another process has just loaded the same
        problem = error.strerror
    _trim(path)
    if (kept := _open(folder, key)) is None and problem:
        _warn_of_cache(folder, f"for new code: {problem}")
    return kept


def _trim(newest: Path) -> None:
    """Drop the least recently used libraries, and the drafts of processes that were killed."""
    total = 0
    for status, file in _newest_first(newest.parent, "[0-9a-f]" * 2 * _DIGITS + newest.suffix):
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
