import contextlib
import errno
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gradrules.errors import CompileError
from gradrules.program.engines.native import compilers, toolchain

SCRIPT = """
import sys, numpy as np, gradrules as gr
for k in (2, 3):
    print(gr.prepare(gr.gradient(lambda x: np.sum(x**k)), engine=sys.argv[1])(np.ones(2)))
"""


@pytest.fixture
def run(tmp_path):
    """Runs the script in a new process, with a compiler that logs its calls."""
    log, compiler = tmp_path / "log", tmp_path / "logging-cc"
    compiler.write_text(f'#!/bin/sh\necho >> "{log}"\nexec "{shutil.which("cc")}" "$@"\n')
    compiler.chmod(0o700)

    def call(engine="native", cc=compiler):
        log.write_text("")
        env = os.environ | {"CC": str(cc), "GRADRULES_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-W", "always", "-c", SCRIPT, engine]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        done.right = done.stdout == "[2. 2.]\n[3. 3.]\n"
        done.compiled = bool(log.read_text())
        return done

    return call


def test_the_cache_is_reused_unless_damaged_or_shared(run, tmp_path):
    def outcome():
        done = run()
        assert done.right, done.stderr
        return done.compiled

    assert [outcome(), outcome()] == [True, False]
    assert (tmp_path / "cache").stat().st_mode & 0o777 == 0o700
    for library in (tmp_path / "cache").iterdir():
        library.write_bytes(library.read_bytes()[:4000])
    assert [outcome(), outcome()] == [True, False]
    (tmp_path / "cache").chmod(0o777)
    assert outcome()


@pytest.mark.parametrize("cc", ["no-such-compiler", "false"])
def test_without_a_working_compiler(run, cc):
    automatic = run("auto", cc)
    assert automatic.right
    assert automatic.stderr.count("slower NumPy engine") == 1
    assert 'engine="numpy"' in run("native", cc).stderr


def test_processes_may_fill_the_cache_at_once(run, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        for done in pool.map(run, ["native"] * 3):
            assert done.right, done.stderr
    assert {file.suffix for file in (tmp_path / "cache").iterdir()} == {".so"}
    later = run()
    assert later.right and not later.compiled


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "parent" / "cache"
    monkeypatch.setenv("GRADRULES_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def compiles(cache, monkeypatch):
    """Loads a library as a new process would, checks it, and says whether it had to be built."""
    builds, build = [], toolchain._build
    monkeypatch.setattr(toolchain, "_build", lambda *args: builds.append(args) or build(*args))

    def load(n=7):
        builds.clear()
        monkeypatch.setattr(toolchain, "_loaded", {})
        assert toolchain.load(f"int answer(void) {{ return {n}; }}").answer() == n
        return bool(builds)

    return load


@pytest.mark.parametrize(
    "script",
    [
        "#!/bin/sh\nexit 0",
        "#!/bin/sh\nkill -9 $$",
        "#!/bin/sh\nprintf '\\377' >&2; exit 1",
        '#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done; echo rubbish > "$2"',
        "not a program",
    ],
)
def test_a_compiler_that_misbehaves_is_a_compile_error(script, compiles, tmp_path, monkeypatch):
    (tmp_path / "cc").write_text(script)
    (tmp_path / "cc").chmod(0o700)
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    for _ in range(2):
        with pytest.raises(CompileError, match=r"\$CC"):
            compiles()


def test_an_unclosed_quote_in_cc_is_a_compile_error(compiles, monkeypatch):
    monkeypatch.setenv("CC", "cc '-O1")
    with pytest.raises(CompileError, match="not found"):
        compiles()


def test_a_compiler_without_the_tuned_options_serves(compiles, tmp_path, monkeypatch):
    script = tmp_path / "plain.sh"
    script.write_text('case "$*" in *-march=native*) exit 1;; esac; exec cc "$@"')
    monkeypatch.setenv("CC", f"sh '{script}'")
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize("blocked", ["parent", "parent/cache"])
def test_a_file_in_the_folders_place(blocked, compiles, tmp_path):
    file = tmp_path / blocked
    file.parent.mkdir(mode=0o700, exist_ok=True)
    file.write_text("mine")
    with pytest.warns(RuntimeWarning, match="is ignored .*File exists") as told:
        assert [compiles(), compiles()] == [True, True]
    assert len(told) == 1
    assert file.read_text() == "mine"


def test_a_read_only_cache_is_still_read(compiles, cache, monkeypatch):
    assert compiles()

    def refusing(function):
        def call(path, *args, **kwargs):
            if cache in Path(path).parents:
                raise OSError(errno.EROFS, "Read-only file system")
            return function(path, *args, **kwargs)

        return call

    for name in ("mkdir", "utime"):  # permissions would not stop root
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    with pytest.warns(RuntimeWarning, match="for new code: Read-only"):
        assert [compiles(), compiles(8), compiles(8)] == [False, True, True]


def test_a_full_cache_keeps_no_half_written_file(compiles, cache, monkeypatch):
    def write_half(path, data, write=Path.write_bytes):
        write(path, data[: len(data) // 2])
        assert not list(cache.glob("*.so"))  # what another process would see now
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.warns(RuntimeWarning, match="No space"):
        assert compiles()
    assert not list(cache.iterdir())


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b"?" + b[1:]])
def test_a_damaged_library_is_replaced(damage, compiles, cache):
    compiles()
    [library] = cache.iterdir()
    contents = library.read_bytes()
    library.unlink()  # this process has it mapped
    library.write_bytes(damage(contents))
    library.chmod(0o600)
    assert [compiles(), compiles()] == [True, False]


def test_each_processor_has_its_own_libraries(compiles, monkeypatch):
    assert compiles()
    with monkeypatch.context() as patch:
        patch.setattr(toolchain, "_processor", lambda: "x86_64 flags: sse2")
        assert [compiles(), compiles()] == [True, False]
    assert not compiles()


def test_the_processor_is_known_without_glibc(monkeypatch):
    def unknown(name):
        raise ValueError("unrecognized configuration name")

    monkeypatch.setattr(os, "confstr", unknown)
    assert os.uname().machine in toolchain._processor.__wrapped__()


def test_the_cache_is_private_whatever_the_umask(compiles, cache):
    before = os.umask(0)
    try:
        assert [compiles(), compiles()] == [True, False]
    finally:
        os.umask(before)
    modes = [path.stat().st_mode & 0o777 for path in (cache.parent, cache, *cache.iterdir())]
    assert modes == [0o700, 0o700, 0o600]


@pytest.mark.parametrize("mode", [0o770, 0o707])
@pytest.mark.parametrize("height", range(4))
def test_nothing_is_loaded_from_where_others_can_write(height, mode, compiles, cache):
    compiles()
    [library] = cache.iterdir()
    [library, *library.parents][height].chmod(mode)
    with pytest.warns(RuntimeWarning, match="can write to") if height else contextlib.nullcontext():
        assert compiles()


def test_only_a_parent_may_be_sticky_and_shared(compiles, cache):
    compiles()
    cache.parent.chmod(0o1777)
    assert not compiles()
    cache.chmod(0o1777)
    with pytest.warns(RuntimeWarning, match="can write to"):
        assert compiles()


def test_a_link_is_judged_by_where_it_leads(compiles, cache, tmp_path, monkeypatch):
    compiles()
    (tmp_path / "link").symlink_to(cache)
    monkeypatch.setenv("GRADRULES_CACHE_DIR", str(tmp_path / "link"))
    assert not compiles()
    cache.parent.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="can write to"):
        assert compiles()


def test_another_users_cache_is_not_loaded(compiles, monkeypatch):
    compiles()
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.warns(RuntimeWarning, match="can write to"):
        assert compiles()


def test_the_cache_drops_the_least_recently_used(compiles, cache, monkeypatch):
    compiles(1)
    [first] = cache.iterdir()
    monkeypatch.setattr(toolchain, "_MAX_CACHE_BYTES", first.stat().st_size * 5 // 2)
    compiles(2)
    abandoned, foreign = cache / f"{toolchain._DRAFT_PREFIX}x", cache / "notes.txt"
    abandoned.mkdir()
    foreign.write_text("mine")
    for path in cache.iterdir():
        os.utime(path, (0, 0 if path == first else 1))
    assert [compiles(1), compiles(3), compiles(1), compiles(2)] == [False, True, False, True]
    assert len(list(cache.glob("*.so"))) == 2
    assert foreign.exists() and not abandoned.exists()


def test_nothing_is_added_to_a_cached_library(compiles, cache, monkeypatch):
    """That would break its signature on macOS."""
    built, keep = [], toolchain._keep
    monkeypatch.setattr(toolchain, "_keep", lambda *a: built.append(a[0].read_bytes()) or keep(*a))
    compiles()
    assert [file.read_bytes() for file in cache.iterdir()] == built


@pytest.mark.parametrize(
    ("system", "place"),
    [("Linux", ".cache/gradrules/*.so"), ("Darwin", "Library/Caches/gradrules/*.dylib")],
)
def test_the_usual_place_of_the_cache(system, place, compiles, tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("GRADRULES_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert [compiles(), compiles()] == [True, False]
    assert len(list(tmp_path.glob(place))) == 1


@pytest.fixture
def as_on_windows(cache, monkeypatch):
    options = compilers.options_of(False, False)
    monkeypatch.setattr(compilers, "options_of", lambda *_: options)
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.delattr(os, "geteuid")
    monkeypatch.setenv("HOME", str(cache.parent))


def test_on_windows_the_cache_must_be_in_the_profile(as_on_windows, compiles, cache, monkeypatch):
    monkeypatch.delenv("GRADRULES_CACHE_DIR")
    monkeypatch.setenv("LOCALAPPDATA", str(cache))
    assert [compiles(), compiles()] == [True, False]
    assert len(list(cache.glob("gradrules/*.dll"))) == 1
    monkeypatch.setenv("HOME", str(cache / "another"))
    with pytest.warns(RuntimeWarning, match="another user"):
        assert compiles()


@pytest.mark.filterwarnings("error")
def test_another_process_may_have_loaded_the_same_dll(as_on_windows, compiles, monkeypatch):
    def too_late(draft, path):
        shutil.copy(draft, path)
        raise PermissionError(errno.EACCES, "Access is denied")

    monkeypatch.setattr(Path, "replace", too_late)
    assert [compiles(), compiles()] == [True, False]
