"""What a function changes: aliases, order, errors, and changes that are harmless."""

import collections
import io
import math
import queue
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy import integrate, stats
from states import State, X, draws_or_tells, no_source, prepared, quiet, right_or_told

import gradrules as gr

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("engine", [stats.qmc.Sobol, stats.qmc.Halton])
def test_qmc_argument(engine):
    draws_or_tells(prepared(lambda x, q: q.random(1)[0, 0] * x), engine(1, seed=0))


def test_seed_sequence():
    s = np.random.SeedSequence(0)
    draws_or_tells(
        prepared(lambda x: np.random.default_rng(s.spawn(1)[0]).normal() * x, changes="follow")
    )


def test_bit_generator():
    b = np.random.PCG64(0)
    draws_or_tells(prepared(lambda x: np.random.Generator(b).normal() * x, changes="follow"))


def test_unseeded_bit_generator():
    draws_or_tells(
        prepared(lambda x: np.random.Generator(np.random.PCG64()).normal() * x, changes="follow")
    )


def test_global_state_is_put_back():
    def f(x):
        state = np.random.get_state()
        np.random.seed(0)
        z = np.random.normal()
        np.random.set_state(state)
        return z * x

    p = prepared(f, changes="follow")
    assert len({(p(1.0), np.random.rand())[1] for _ in range(3)}) == 3


@pytest.mark.parametrize("how", ["clear", "insert", "update"])
def test_container_method_on_argument(how):
    def f(x, o):
        if how == "clear":
            o.h.clear()
            o.h.append(x)
        elif how == "insert":
            o.h.insert(0, x)
        else:
            o.d.update(ok=True)
        return x

    a, b, p = State(h=[], d={"ok": True}), State(h=[], d={"ok": True}), prepared(f)
    for x in (1.0, 2.0):
        f(x, a), p(x, b)
        assert vars(a) == vars(b)
        a.d["ok"] = b.d["ok"] = False


def test_queue_and_stream_under_follow():
    q, s = queue.Queue(), io.StringIO()
    p = prepared(lambda x: (q.put(1), s.write("a"), x)[2], changes="follow")
    right_or_told(lambda: (p(1.0), p(1.0), q.qsize(), len(s.getvalue()))[2:], (2, 2))


def test_stored_array_stays_the_same_array():
    def f(x, o):
        o.current = o.buffer
        return x

    o = State(buffer=np.zeros(3), current=None)
    prepared(f)(1.0, o)
    assert o.current is o.buffer


def test_primitive_sees_assignments_in_order():
    look = gr.nondifferentiable(lambda o, x: o.k * x)

    def f(x, o):
        o.k = 2.0
        first = look(o, x)
        o.k = 3.0
        return first + look(o, x)

    o, p = State(k=1.0), prepared(f)
    right_or_told(lambda: [p(1.0, o), p(1.0, o)], [5.0, 5.0])


def test_nondifferentiable_that_advances_state():
    o, D = State(i=0), np.arange(10.0)

    @gr.nondifferentiable
    def step(x):
        o.i += 1
        return x

    p = prepared(lambda x: step(x) * D[o.i], changes="follow")
    right_or_told(lambda: [p(1.0) for _ in range(4)], [1, 2, 3, 4])


def test_nondifferentiable_shares_a_generator():
    def make():
        r = np.random.default_rng(0)
        noise = gr.nondifferentiable(lambda x: r.normal() + 0 * x)
        return lambda x: noise(x) + 10 * r.normal()

    f, p = make(), prepared(make(), changes="follow")
    right_or_told(lambda: [p(1.0), p(1.0)], [f(1.0), f(1.0)])


def test_write_to_argument_of_function_without_source():
    p, m = prepared(no_source("def f(x, m):\n m.n += 1\n return x")), State(n=0)
    right_or_told(lambda: (p(1.0, m), p(1.0, m), m.n)[2], 2)


def test_same_object_twice():
    def f(x, a, b):
        a.k = x
        return 2 * b.k

    p, a = prepared(f), State(k=1.0)
    p(3.0, State(k=1.0), State(k=1.0))
    assert p(5.0, a, a) == 10


def test_same_array_in_two_attributes():
    def f(x, a):
        a.u[:] = x
        return 2 * a.v

    p, z = prepared(f), np.zeros(3)
    p(X, State(u=np.zeros(3), v=np.zeros(3)))
    assert np.allclose(p(X, State(u=z, v=z)), 2 * X)


def test_argument_that_is_also_outside():
    g = State(k=1.0)

    def f(x, a):
        a.k = x
        return 2 * g.k

    p = prepared(f)
    p(3.0, State(k=1.0))
    right_or_told(lambda: p(5.0, g), 10)


def test_lazy_work_array_is_quiet():
    o = State(w=None)

    def f(x):
        if o.w is None:
            o.w = np.zeros(3)
        o.w[:] = x**2
        return np.sum(o.w)

    quiet(f)


def test_sparse_matrix_made_canonical_is_quiet():
    A = sp.coo_array(([1.0, 2, 3, 4], ([0, 0, 1, 2], [1, 1, 0, 2])))
    quiet(lambda x: np.sum(A @ x) * A.max())


def test_generator_state_put_back_is_quiet():
    r = np.random.default_rng(0)

    def f(x):
        state = r.bit_generator.state
        z = r.normal(size=3)
        r.bit_generator.state = state
        return z @ x

    quiet(f)


def test_shuffled_minibatches_are_quiet():
    def f(x, b):
        b.rng.shuffle(b.order)
        return np.sum(x[b.order[:2]])

    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        prepared(f)(X, State(rng=np.random.default_rng(0), order=np.arange(3)))
    assert not [str(w.message) for w in told]


def test_shuffling_rows_of_an_attribute():
    def f(x, b):
        b.rng.shuffle(b.data)
        return x * b.data.sum()

    b = State(rng=np.random.default_rng(0), data=np.arange(8.0).reshape(4, 2))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        prepared(f)(1.0, b)
    assert sorted(b.data.ravel()) == list(range(8))


def test_first_item_of_a_list_that_grows():
    def f(x, o):
        o.h.append(x)
        return x / o.h[0]

    o, p = State(h=[]), prepared(f)
    right_or_told(lambda: [p(2.0, o), p(6.0, o)], [1.0, 3.0])


@pytest.mark.parametrize("changes", ["warn", "follow"])
def test_counter_read_in_a_callback(changes):
    o = State(n=0)

    def f(x):
        o.n += 1
        return x * integrate.quad(lambda t: o.n, 0, 1)[0]

    p = prepared(f, changes=changes)
    right_or_told(lambda: [p(1.0) for _ in range(3)], [1, 2, 3])


def test_error_leaves_plain_values():
    def f(x, o):
        o.h.append(x)
        return math.sqrt(x)

    o, p = State(h=[]), prepared(f)
    p(1.0, o)
    with pytest.raises(ValueError):
        p(-1.0, o)
    assert type(o.h[-1]) in (float, np.float64)


def test_write_before_an_error():
    def f(x, o):
        o.w[0] = 7.0
        raise ValueError("stop")

    o = State(w=np.zeros(1))
    with pytest.raises(ValueError):
        prepared(f)(1.0, o)
    assert o.w[0] == 7


def test_setattr_hook_with_slots():
    class M:
        __slots__ = ("k",)

        def __setattr__(self, name, value):
            object.__setattr__(self, name, value)

    def f(x, m):
        m.k = x
        return x

    m, p = M(), prepared(f)
    m.k = 0.0
    p(1.0, m), p(2.0, m)
    assert m.k == 2


def test_cache_filled_from_an_argument_is_quiet():
    cache = {}

    def f(x, m):
        if "K" not in cache:
            cache["K"] = 2 * m.w
        return cache["K"] @ x

    quiet(f, State(w=np.ones(3)))


@pytest.mark.parametrize("where", ["attribute", "item"])
def test_update_in_place_keeps_the_array(where):
    def step(o):
        if where == "attribute":
            o.U += 1
        else:
            o.fields["U"] += 1

    U = np.ones(4)
    o = State(U=U) if where == "attribute" else State(fields={"U": U})
    rho, p = U[:2], prepared(step)
    for _ in range(4):
        p(o)
    assert list(rho) == [5, 5]


def test_swapped_buffers():
    def step(o):
        o.b[:] = 2 * o.a
        o.a, o.b = o.b, o.a

    A, B = np.ones(2), np.zeros(2)
    o, p = State(a=A, b=B), prepared(step)
    for _ in range(4):
        p(o)
    assert A[0] == 16


@pytest.mark.parametrize("how", ["plus", "iadd", "defaultdict", "setdefault", "deque", "dirty"])
def test_a_counter_or_a_log_is_quiet(how):
    o = State(n=0, h=[], dd=collections.defaultdict(list), d={}, q=collections.deque(), dirty=True)

    def f(x):
        if how == "plus":
            o.n = o.n + 1
        elif how == "iadd":
            o.h += [1]
        elif how == "defaultdict":
            o.dd["loss"].append(x[0])
        elif how == "setdefault":
            o.d.setdefault("loss", []).append(x[0])
        elif how == "deque":
            o.q.append(1)
        elif o.dirty:
            o.K, o.dirty = np.ones(3), False
        return np.sum(x)

    quiet(f)


def test_a_dict_that_is_assigned_into_and_given_twice():
    def f(x, a, b):
        a["k"] = x
        return b["k"]

    fast, d = prepared(f), {"k": 1.0}
    assert fast(3.0, {"k": 1.0}, {"k": 2.0}) == 2
    with pytest.raises(gr.GradRulesError, match="also reaches in another way"):
        fast(3.0, d, d)


def test_an_array_that_is_written_to_and_is_an_argument():
    def f(x, o):
        o.u[:] = 2 * x
        return x + 0

    fast, o = prepared(f), State(u=np.ones(3))
    fast(np.ones(3), o)
    with pytest.raises(gr.GradRulesError, match="shares its memory with an argument"):
        fast(o.u, o)


def test_a_column_is_not_returned_in_its_tracked_form():
    with pytest.raises(gr.GradRulesError, match="is a Series"):
        prepared(lambda x, o: (x, o.s))(1.0, State(s=pd.Series([1.0])))


def test_large_data_of_an_argument_becomes_an_input_when_it_changes():
    fast, o = prepared(lambda x, o: x * o.data.sum()), State(data=np.ones(5000))
    assert "np.sum" not in fast.explain(1.0, o)
    for k in (2.0, 3.0, 4.0):
        o.data[:] = k
        assert fast(1.0, o) == 5000 * k
    assert fast._allowance.traces == 2


def test_a_tracked_array_is_shuffled_as_a_plain_one():
    def f(x):
        np.random.default_rng(0).shuffle(rows := x.reshape(3, 2) * 1)
        return rows[:, 0] @ X

    x = np.arange(6.0)
    assert gr.value_and_gradient(gr.overdub(f))(x)[0] == f(x)


def test_the_last_item_of_a_list_that_grows_is_assigned():
    def f(x, o):
        o.h[-1] = x
        o.h.append(0.0)
        return x

    fast, o = prepared(f), State(h=[0.0])
    assert ([fast(x, o) for x in (1.0, 2.0, 3.0)], o.h) == ([1, 2, 3], [1, 2, 3, 0])


def test_what_a_gradient_stores_is_what_the_function_left():
    def f(x, o):
        o.a = o.b = 2 * x
        o.a[0] = 7.0
        o.d.update(k=x[1])
        return x @ x

    fast, o = prepared(gr.gradient(f)), State(a=None, b=None, d={})
    for x in (X, 2 * X):
        fast(x, o)
        assert (o.a is o.b, o.a.tolist(), o.d) == (True, [7, 2 * x[1], 2 * x[2]], {"k": x[1]})


def test_a_stored_view_stays_a_view():
    def f(x, o):
        o.head = o.data[:2]
        return x

    fast, o = prepared(f), State(data=np.zeros(3), head=None)
    for x in (1.0, 2.0):
        fast(x, o)
        assert o.head.base is o.data
