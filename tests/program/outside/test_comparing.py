"""Changes that `==` overlooks."""

import collections

import numpy as np
import pytest
from states import prepared, sees

from gradrules.program.outside.comparing import same_items

pytestmark = pytest.mark.filterwarnings("error")
EACH_MODE = pytest.mark.parametrize("changes", ["warn", "follow"])


@EACH_MODE
@pytest.mark.parametrize("length", [3, 100])
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_the_order_of_a_dict(kind, length, changes):
    rates = kind((i, i + 1.0) for i in range(length))

    def rotate():
        if kind is dict:
            rates[0] = rates.pop(0)
        else:
            rates.move_to_end(0)

    sees(lambda x: x * np.array([*rates.values()])[0], rotate, changes)


@EACH_MODE
@pytest.mark.parametrize(("old", "new"), [(0.0, -0.0), (1, True), (2, 2.0), ((1,), (1.0,))])
def test_an_equal_item_that_behaves_otherwise(old, new, changes):
    items = [old] * 100
    sees(lambda x: x * len(repr(items[0])), lambda: items.__setitem__(0, new), changes)


def test_an_array_that_is_reshaped_in_place():
    table = np.arange(4.0).reshape(2, 2).copy()
    sees(lambda x: np.sum(x * table[0]), lambda: table.resize((1, 4), refcheck=False), "warn")


def test_new_objects_with_the_same_contents_are_no_change():
    def made():
        return {"a": [float(i) / 2 for i in range(-2, 98)], "b": (int("999"), np.float32(0))}

    assert same_items(made(), made())
    items = made()["a"]
    fast = prepared(lambda x: x * sum(items))
    assert fast(1.0) == fast(1.0) == 2375
    items[:] = made()["a"]
    assert fast(2.0) == 4750
