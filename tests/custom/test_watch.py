"""What a pullback is shown."""

import array
import ctypes
import sys
import threading
import types
from collections import OrderedDict, UserDict, deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve

import gradrules as gr
from gradrules.core.telling import gathering

X = np.array([1.0, 2.0])
SCALE = 0.0


def squared_twice(slope, store):
    """The gradient of x**4, by a rule for x**2 that keeps its slope where the test says."""

    @gr.grad
    def square(x):
        store(2 * x)
        return x * x, lambda g: (g * slope(),)

    return gr.gradient(lambda x: np.sum(square(square(x))))(X).tolist()


@pytest.mark.parametrize("count", [1, 64, 65, 5000])
def test_a_buffer_in_a_list_of_any_length(count):
    buffers = [np.zeros(2) for _ in range(count)]
    assert squared_twice(lambda: buffers[-1], lambda s: np.copyto(buffers[-1], s)) == [4, 32]
    assert buffers[-1].tolist() == [2, 8]


@pytest.mark.parametrize("depth", [1, 5, 3000])
def test_a_buffer_at_any_depth(depth):
    nest = buffer = np.zeros(2)
    for _ in range(depth):
        nest = [nest]

    def slope():
        found = nest
        while type(found) is list:
            (found,) = found
        return found

    assert squared_twice(slope, lambda s: np.copyto(buffer, s)) == [4, 32]


def test_a_sparse_matrix_that_is_refilled_or_replaced():
    matrix = sparse.csr_array(np.eye(2))
    assert squared_twice(lambda: matrix.diagonal(), lambda s: np.copyto(matrix.data, s)) == [4, 32]

    def replace(s):
        nonlocal matrix
        matrix = sparse.csr_array(np.diag(s))

    assert squared_twice(lambda: matrix.diagonal(), replace) == [4, 32]


def test_a_buffer_is_put_back_where_c_points():
    work = np.zeros(2)
    address = work.ctypes.data

    def slope():
        return np.frombuffer(ctypes.string_at(address, work.nbytes))

    assert squared_twice(slope, lambda s: np.copyto(work, s)) == [4, 32]


def test_a_pullbacks_own_counters_go_on():
    state, count = types.SimpleNamespace(count=0, slope=None), 0

    def slope():
        nonlocal count
        count += 1
        state.count += 1
        return state.slope

    assert squared_twice(slope, lambda s: setattr(state, "slope", s)) == [4, 32]
    assert (count, state.count) == (2, 2)


def in_another_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


def pulled_while(slope, change, meanwhile):
    """Pull back, after `change()`, through a rule whose pullback lets another thread run."""
    pause = iter(lambda: in_another_thread(meanwhile), 0)  # the walk cannot see into this

    @gr.grad
    def scaled(x):
        return slope() * x, lambda g: (next(pause) or g * slope(),)

    pullback = gr.vjp(scaled, 1.0)[1]
    change()
    return pullback(1.0)[0]


def test_another_threads_writes_to_variables_all_count():
    cell = 3.0

    def count_up():
        global SCALE
        nonlocal cell
        cell, SCALE = cell + 1, SCALE + 1

    start = SCALE
    assert pulled_while(lambda: cell + SCALE, count_up, count_up) == 3 + start
    assert (cell, SCALE) == (5, start + 2)


def test_another_threads_write_to_an_attribute_is_kept_and_told():
    state = types.SimpleNamespace(scale=3.0)
    with pytest.warns(RuntimeWarning, match="scale was assigned, perhaps by another thread"):
        pulled_while(
            lambda: state.scale,
            lambda: setattr(state, "scale", 4.0),
            lambda: setattr(state, "scale", 5.0),
        )
    assert state.scale == 5


def test_another_threads_write_to_an_array_is_kept():
    work = np.array([3.0, 0.0])
    assert pulled_while(lambda: work[0], lambda: work.fill(4), lambda: work.put(1, 7)) == 3
    assert work.tolist() == [4, 7]


def test_a_method_that_updates_an_attribute_of_the_same_name():
    class Counter:
        value = 0

        def tick(self):
            self.value += 1

    state, counter = Counter(), Counter()
    counter.tick()

    def slope():
        counter.tick()
        return state.value

    assert squared_twice(slope, lambda s: setattr(state, "value", s)) == [4, 32]
    assert counter.value == 3


def test_a_checkpoint_leaves_the_state_of_the_last_call():
    position, last = np.zeros(1), None

    @gr.checkpoint
    def step(x):
        nonlocal last
        position[0] += 1
        last = position[0]
        return x * position[0]

    gradient = gr.gradient(lambda x: step(step(step(x))))
    assert (gradient(1.0), last, gradient(1.0), last) == (6, 3, 120, 6)


def test_a_matrix_that_scipy_tidies_in_place():
    matrix = sparse.csc_array(([1.0, 2, 3, 1, 4], [1, 0, 0, 0, 1], [0, 3, 5]), shape=(2, 2))
    dense = matrix.toarray()

    @gr.grad
    def apply(x):
        return matrix.T @ x, lambda g: (spsolve(matrix, matrix @ (matrix @ g)),)

    found = gr.gradient(lambda x: np.sum(apply(apply(x))))(X)
    np.testing.assert_allclose(found, dense @ dense @ np.ones(2))
    assert matrix.toarray().tolist() == dense.tolist()


def test_an_output_that_is_replaced_gets_what_the_pullback_writes():
    sink = {}

    @gr.grad
    def tapped(x):
        return x, lambda g: (sink.setdefault("g", g),)

    pullback = gr.vjp(tapped, 1.0)[1]
    sink = {}
    assert pullback(3.0) == (3,) and sink == {"g": 3}


@pytest.mark.parametrize("item", [np.array, tuple, list, lambda s: float(s[0])])
@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize(
    "make", [dict, OrderedDict, lambda: [None] * 3, lambda: [np.zeros(1) for _ in range(40)]]
)
def test_an_item_that_is_replaced(make, held, item):
    state = make()
    owner = types.SimpleNamespace(state=state)
    read = (lambda: owner.state[2]) if held else (lambda: state[2])

    @gr.grad
    def square(x):
        state[2] = item(np.ravel(2 * x))
        return x * x, lambda g: (g * np.ravel(read())[0],)

    gradient = gr.gradient(lambda x: square(square(x)))
    assert gradient(2.0) == 32 and np.ravel(state[2])[0] == 8
    assert gr.derivative(lambda x: square(square(x)))(3.0) == 108


@pytest.mark.parametrize("make", [list, deque, lambda: deque(maxlen=1)])
def test_the_last_item_of_a_growing_sequence(make):
    history = make()
    assert squared_twice(lambda: history[-1], history.append) == [4, 32]
    assert history[-1].tolist() == [2, 8]


def test_a_stack_and_a_dict_that_the_pullback_empties():
    stack, saved = [], {}
    assert squared_twice(stack.pop, stack.append) == [4, 32]
    assert squared_twice(lambda: saved.pop("s"), lambda s: saved.update(s=s)) == [4, 32]
    assert not stack and not saved


def test_a_set_that_is_refilled():
    active = set()

    @gr.grad
    def relu(x):
        active.clear()
        active.update(np.flatnonzero(x > 0).tolist())
        return np.maximum(x, 0), lambda g: (g * [i in active for i in range(2)],)

    found = gr.gradient(lambda x: np.sum(relu(x - 1.5) + relu(1.5 - x)))(X)
    assert found.tolist() == [-1, 1]


@pytest.mark.parametrize("held", [False, True])
def test_what_a_pullback_writes_to_a_container_goes_on(held):
    state, log = {"calls": 0}, []
    owner = types.SimpleNamespace(state=state, log=log)

    def count(state, log, name):
        state["calls"] += 1
        log.extend([name])

    def slope(state, log):
        count(state, log, "back")
        state["total"] = state.get("total", 0.0) + 0.5
        return state["slope"]

    def store(s):
        count(state, log, "forth")
        state["slope"] = s

    read = (lambda: slope(owner.state, owner.log)) if held else (lambda: slope(state, log))
    assert squared_twice(read, store) == [4, 32]
    assert (state["calls"], state["total"], log) == (4, 1, ["forth", "forth", "back", "back"])


@pytest.mark.parametrize("yes, no", [(True, False), ("T", "N"), (1.0, None), ([1], [])])
@pytest.mark.parametrize("as_item", [False, True])
def test_a_flag_that_the_rule_sets(yes, no, as_item):
    state, items = types.SimpleNamespace(), {}

    @gr.grad
    def magnitude(x):
        state.negative = items["negative"] = yes if x < 0 else no
        if as_item:
            return abs(x), lambda g: (-g if items["negative"] == yes else g,)
        return abs(x), lambda g: (-g if state.negative == yes else g,)

    assert gr.gradient(lambda x: magnitude(x) + 2 * magnitude(-x))(1.0) == 3
    pullback = gr.vjp(magnitude, 1.0)[1]
    magnitude(-1.0)
    assert pullback(1.0) == (1,)


def test_a_switch_that_is_set_for_the_reverse_pass():
    doubled, options, hooks = False, {"tripled": False}, []

    @gr.grad
    def same(x):
        return x, lambda g: (g * (1 + doubled) * (1 + 2 * options["tripled"]) + len(hooks),)

    pullback = gr.vjp(same, 1.0)[1]
    assert pullback(1.0) == (1,)
    doubled = options["tripled"] = True
    hooks.append(print)
    assert pullback(1.0) == (7,)


@pytest.mark.parametrize("make", [ctypes.c_double * 2, lambda: array.array("d", [0, 0])])
def test_a_buffer_that_is_no_array(make):
    work = make()

    def store(s):
        work[0], work[1] = s

    assert squared_twice(lambda: np.array(work), store) == [4, 32]
    assert list(work) == [2, 8]


def test_another_thread_sees_the_present_items():
    slopes, seen = {"mine": 3.0}, []
    look = lambda: seen.append(slopes["mine"])  # noqa: E731
    assert pulled_while(lambda: slopes["mine"], lambda: slopes.update(mine=4.0), look) == 3
    assert seen == [4]


def test_a_buffer_that_two_threads_rules_share_is_told():
    work, told = np.array([3.0]), []

    @gr.grad
    def scaled(x):
        return work[0] * x, lambda g: (g * work[0],)

    def differentiate():
        with gathering() as notices:
            gr.gradient(scaled)(1.0)
        told.extend(notices)

    assert pulled_while(lambda: work[0], lambda: work.fill(4), differentiate) == 3
    assert "several threads" in told[0].message


@pytest.mark.parametrize("make", [UserDict, lambda: np.empty(1, object)])
def test_an_item_of_another_kind_of_container(make):
    state = make()
    assert squared_twice(lambda: state[0], lambda s: state.__setitem__(0, s)) == [4, 32]
    assert state[0].tolist() == [2, 8]


def test_a_series_a_structure_and_a_threads_own_attribute():
    class Pair(ctypes.Structure):
        _fields_ = (("both", ctypes.c_double * 2),)

    series, pair, local = pd.Series([0.0, 0.0]), Pair(), threading.local()
    for slope, store in [
        (lambda: series.to_numpy(), lambda s: series.__setitem__(slice(None), s)),
        (lambda: np.array(pair.both), lambda s: setattr(pair, "both", tuple(s))),
        (lambda: local.slope, lambda s: setattr(local, "slope", s)),
    ]:
        assert squared_twice(slope, store) == [4, 32]


def test_an_attribute_that_a_later_call_puts_over_a_default():
    class State:
        sign = 1.0

    state = State()

    @gr.grad
    def magnitude(x):
        if x < 0:
            state.sign = -1.0
        return abs(x), lambda g: (g * state.sign,)

    assert gr.gradient(lambda x: magnitude(x) + 2 * magnitude(-x))(1.0) == 3
    assert state.sign == -1


def test_an_item_that_is_added_for_the_pullback_after_the_rule_returns():
    later = {"other": 1}

    @gr.grad
    def same(x):
        return x, lambda g: (g * later["factor"],)

    def f(x):
        y = same(x)
        later["factor"] = 3.0
        return y

    assert gr.gradient(f)(1.0) == 3


def test_threads_that_keep_their_slopes_in_one_dict():
    slopes = {}

    @gr.grad
    def square(x):
        slopes[key := threading.get_ident()] = 2 * x
        return x * x, lambda g: (g * slopes[key],)

    gradient, points = gr.gradient(lambda x: square(square(x))), np.arange(1000.0)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(gradient, points)) == list(4 * points**3)
    finally:
        sys.setswitchinterval(interval)
