import linecache
import subprocess
import sys

import pytest

TYPED = """
import math, gradrules as gr
def f(x):
    return math.sin(x)

print(gr.gradient(gr.overdub(f))(0.0))
"""


@pytest.mark.skipif(
    not hasattr(linecache, "_getlines_from_code"), reason="this Python does not keep what is typed"
)
@pytest.mark.parametrize("options", [["-i"], ["-c", TYPED]], ids=["prompt", "command"])
def test_what_was_typed_is_followed(options):
    done = subprocess.run([sys.executable, *options], input=TYPED, capture_output=True, text=True)
    assert done.stdout == "1.0\n", done.stderr
