"""The time to import gradrules in a new process, against NumPy's. The limit is three times."""

import os
import subprocess
import sys
import tempfile

from timing import figure, print_table

LIMIT = 3
SCRIPT = """
import time
start = time.process_time()
import numpy
middle = time.process_time()
import gradrules
print(middle - start, time.process_time() - start)
"""


def measure(rounds=9):
    """The least CPU seconds to import NumPy, and gradrules with it, once bytecode is cached."""
    with tempfile.TemporaryDirectory() as cache:
        # BLAS threads spin when they start, which would count as NumPy's time and flatter us.
        env = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "OPENBLAS_NUM_THREADS": "1"}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [sys.executable, "-c", SCRIPT]
        runs = [subprocess.check_output(command, env=env).split() for _ in range(rounds + 1)]
    numpy, gradrules = (min(map(float, times)) for times in zip(*runs[1:], strict=True))
    return numpy, gradrules


if __name__ == "__main__":
    numpy, gradrules = measure()
    row = [figure(1000 * numpy), figure(1000 * gradrules), figure(gradrules / numpy)]
    print_table(["import numpy, ms", "import gradrules, ms", "ratio"], [row])
    if gradrules > LIMIT * numpy:
        sys.exit(f"Importing gradrules takes over {LIMIT} times as long as importing NumPy.")
