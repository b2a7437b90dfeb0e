"""How much memory this process may take, so that what cannot fit is refused at once."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_PROCESS, _GROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")
_IF_UNKNOWN = 1 << 34


def room() -> tuple[int, str]:
    """The bytes under the tightest limit, and what sets it."""
    return min([(_physical(), "this machine's memory"), *_of_process(), *_of_groups()])


def _physical() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return _IF_UNKNOWN


def _of_process() -> Iterator[tuple[int, str]]:
    try:
        import resource
    except ImportError:  # Windows
        return
    for kind, field, name in (
        (resource.RLIMIT_AS, 0, "the limit on address space (ulimit -v)"),
        (resource.RLIMIT_DATA, 5, "the limit on data (ulimit -d)"),
    ):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            pages = _text(_PROCESS / "statm").split()
            used = int(pages[field]) * resource.getpagesize() if pages else 0
            yield max(limit - used, 0), name


def _of_groups() -> Iterator[tuple[int, str]]:
    """A cgroup's limit also holds for the groups in it."""
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, file = (_GROUPS / "memory", "limit_in_bytes") if controllers else (_GROUPS, "max")
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            if (limit := _text(root / folder / f"memory.{file}").strip()).isdigit():
                yield int(limit), "the memory limit of the container (its cgroup)"


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""
