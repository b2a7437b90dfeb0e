import gc
import zlib

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from gradrules.core.operation import registered

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, help="run only one test in this many")


def pytest_collection_modifyitems(config, items):
    """Each version of NumPy gets another part, which changes only when the tests do."""
    step = config.getoption("one_in")
    seed = zlib.crc32(np.__version__.encode())
    # Shuffled, or a test with five cases for each function would always get the same case.
    order = np.random.default_rng(seed).permutation(len(items))
    config.hook.pytest_deselected(items=[x for x, i in zip(items, order, strict=True) if i % step])
    items[:] = [x for x, i in zip(items, order, strict=True) if not i % step]


@pytest.fixture(autouse=True, scope="session")
def private_compile_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADRULES_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="module")
def survivors_frozen():
    """Or each full collection would walk the frameworks, and all that earlier tests have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def numpy_rules_restored():
    """Rules for NumPy's own functions are global, so a test must take its own away again."""
    yield
    for op in registered():
        if op.is_numpy and op.rules is not None:
            op.rules = None
            op.rules_changed()


@pytest.fixture(params=["native", "numpy"])
def engine(request):
    return request.param
