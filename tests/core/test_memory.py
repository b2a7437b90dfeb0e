import subprocess
import sys

import numpy as np
import pytest

import gradrules as gr
from gradrules.core import memory

LIMITED = """
import resource, numpy as np, gradrules as gr
used = int(open("/proc/self/statm").read().split()[{field}]) * resource.getpagesize()
resource.setrlimit(resource.{limit}, (used + 2**29, -1))
x = np.ones(6000)
for operator in (
    gr.hessian(lambda x: x @ x),
    gr.jacobian(np.sin),
    gr.jacobian(np.sin, backend=gr.Forward()),
    gr.jacobian(np.sin, backend=gr.Reverse()),
    gr.jacobian(lambda x: x * x.sum(), backend=gr.Sparse()),
):
    try:
        operator(x)
    except gr.GradRulesError as error:
        print(str(error).splitlines()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
@pytest.mark.parametrize(("limit", "field"), [("RLIMIT_AS", 0), ("RLIMIT_DATA", 5)])
def test_a_limit_on_the_process(limit, field):
    code = LIMITED.format(limit=limit, field=field)
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    *dense, pattern = run.stdout.splitlines()
    assert ["ulimit" in line for line in dense] == [True] * 4
    assert "not sparse" in pattern


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")],
)
def test_the_limit_of_a_container(line, file, tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text(f"5:devices:/\n{line}\n")
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text(f"{2**28}\n")
    (tmp_path / "memory.max").write_text("max\n")
    monkeypatch.setattr(memory, "_PROCESS", tmp_path)
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    with pytest.raises(gr.GradRulesError, match="cgroup"):
        gr.jacobian(np.sin)(np.ones(4000))
