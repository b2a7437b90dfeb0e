import pytest
from states import no_source, prepared

from gradrules.overdubbing import preparing

LOOP = "def f(x, n):\n    for _ in range(n):\n        x = x + 1\n    return x"


@pytest.mark.filterwarnings("error")
def test_loops_without_source_are_explained_and_long_ones_warn(monkeypatch):
    monkeypatch.setattr(preparing, "_SLOW_TO_PREPARE", 50)
    fast = prepared(no_source(LOOP))
    assert "unrolled: the loops of f (<string>:1), since its source is not" in fast.explain(0.0, 5)
    with pytest.warns(RuntimeWarning, match="are traced step by step.*define it in a file"):
        assert fast(0.0, 100) == 100
    assert "unrolled" not in prepared(no_source("def f(x): return 2 * x")).explain(0.0)
