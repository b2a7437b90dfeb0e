import os
import shutil
import subprocess
import sys

import pytest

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
