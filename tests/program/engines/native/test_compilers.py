import platform
import shlex
import subprocess
import sys
from importlib import resources

import numpy as np
import pytest

import gradrules as gr
from gradrules.errors import CompileError
from gradrules.program.engines import native
from gradrules.program.engines.native import compilers, toolchain

ZIG = compilers.find_zig()
needs_zig = pytest.mark.skipif(not ZIG, reason="needs the extra 'zig'")


def program(path):
    path.parent.mkdir(exist_ok=True)
    path.touch(0o700)
    return str(path)


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """The only folder on the PATH."""
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


def test_the_order_of_compilers(bare, monkeypatch):
    monkeypatch.setattr(compilers, "find_zig", lambda: None)
    with pytest.raises(CompileError, match="pip install ziglang"):
        compilers.find_compiler()
    monkeypatch.setattr(compilers, "find_zig", lambda: ["zig", "cc"])
    assert compilers.find_compiler() == ["zig", "cc"]
    for name in ("clang", "gcc", "cc"):
        assert [program(bare / name)] == compilers.find_compiler()
    monkeypatch.setenv("CC", "missing")
    with pytest.raises(CompileError, match="'missing' was not found"):
        compilers.find_compiler()


def test_cc_may_have_spaces_and_on_windows_backslashes(bare, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    path = program(bare / r"Program Files\mingw\gcc")
    monkeypatch.setenv("CC", path)
    assert compilers.find_compiler() == [path]
    monkeypatch.setenv("CC", rf'"{path}" -IC:\include')
    assert compilers.find_compiler() == [path, r"-IC:\include"]


def test_apples_offer_to_install_a_compiler_is_passed_over(bare, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(compilers.shutil, "which", lambda name: name and f"/usr/bin/{name}")
    monkeypatch.setattr(compilers, "find_zig", lambda: ["zig", "cc"])
    for tools, expected in (("", "zig"), ("/Library/Developer", "/usr/bin/cc")):
        monkeypatch.setattr(compilers, "output_of", lambda *_, tools=tools: tools)
        assert compilers.find_compiler()[0] == expected


def loss(w):
    hidden = np.tanh(w @ w.T)
    return np.sum(np.log1p(np.exp(hidden)) ** 1.5 * np.sin(hidden)) + np.max(hidden)


W = np.cos(np.arange(1200.0)).reshape(40, 30) / 5


@needs_zig
@pytest.mark.parametrize("cc", ["", shlex.join([sys.executable, "-m", "ziglang", "cc"])])
def test_zig_serves_where_there_is_no_other_compiler(cc, bare, monkeypatch):
    monkeypatch.setenv("CC", cc)
    found = gr.prepare(gr.gradient(loss), engine="native")(W)
    np.testing.assert_allclose(found, gr.gradient(loss)(W), rtol=0, atol=1e-12)


@needs_zig
@pytest.mark.parametrize("target", ["x86_64-windows-gnu", "aarch64-macos", "x86_64-linux-musl"])
def test_the_c_compiles_for_other_systems(target, tmp_path, monkeypatch):
    """To link it too, Zig would first spend a minute on each system's libraries."""
    sources, load = [], toolchain.load
    monkeypatch.setattr(toolchain, "load", lambda c, *how: sources.append(c) or load(c, *how))
    gr.prepare(gr.gradient(loss), engine="native")(W)
    (tmp_path / "kernels.c").write_text(next(each for each in sources if "k0(" in each))
    for file in ("kernels.c", *(resources.files(native) / x for x in ("pool.c", "runtime.c"))):
        command = [*ZIG, "-target", target, "-O1", "-c", file, "-o", "object.o"]
        subprocess.run(command, cwd=tmp_path, check=True)
