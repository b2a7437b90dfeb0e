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
    parser.addoption("--sample", action="append", default=[], help="a path to run only a part of")
    parser.addoption("--one-in", type=int, default=1, help="of how many sampled tests one is run")


def pytest_collection_modifyitems(config, items):
    """Each version of NumPy gets another sample, and always the same one."""
    paths, step = tuple(config.getoption("sample")), config.getoption("one_in")
    kept, dropped, counts = [], [], {}
    for item in items:
        if item.nodeid.startswith(paths):
            name = item.nodeid.partition("[")[0]
            counts[name] = counts.get(name, 0) + 1
            if zlib.crc32(f"{np.__version__} {counts[name]} {name}".encode()) % 1009 % step:
                dropped.append(item)
                continue
        kept.append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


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
