import numpy as np
from states import prepared


def test_explain_shows_the_size_of_a_mask_as_a_guard():
    fast = prepared(lambda x: x[x > 1].sum())
    assert "guards: test_variants.py:" in fast.explain(np.arange(4.0))
