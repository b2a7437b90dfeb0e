"""Random signatures and calls, against `inspect.Signature.bind`."""

import inspect
import random

import pytest

import gradrules as gr

NAMES = ["x", "args", "kwargs", "of", "self", "f", "cls", "function", "rule", "mode", "g", "target"]


def random_parameters(rng):
    names = rng.sample(NAMES, len(NAMES))
    count = rng.randint(0, 4)
    required = rng.randint(0, count)
    parts = [names.pop() + (f"={i}.5" if i >= required else "") for i in range(count)]
    if count and rng.random() < 0.4:
        parts.insert(rng.randint(1, count), "/")
    keywords = [names.pop() + rng.choice(["", "=9.5"]) for _ in range(rng.randint(0, 2))]
    if not count or rng.random() < 0.4:
        parts.append("*" + names.pop())
    elif keywords:
        parts.append("*")
    return ", ".join(parts + keywords + ["**" + names.pop()] * (rng.random() < 0.4))


def define(parameters, body):
    scope = {"_body": body, "__name__": __name__}
    exec(f"def target({parameters}): {'return _body(locals())' if body else '...'}", scope)
    return scope["target"]


def weighted(args):
    return sum((i + 2) * arg for i, arg in enumerate(args))


def declare(form, parameters, signature, seen):
    def read(variables):
        bound = inspect.BoundArguments(signature, {n: variables[n] for n in signature.parameters})
        return bound.args, bound.kwargs

    def rule(args, kwargs, first=()):
        seen.append((args, kwargs))
        return weighted(args), lambda g: (*first, *[(i + 10) * g for i in range(len(args))])

    if form == "grad":
        return gr.grad(define(parameters, lambda v: rule(*read(v))))
    function = define(parameters, lambda v: weighted(read(v)[0]))
    if form == "grad of":
        gr.grad(of=gr.primitive(function))(define(parameters, lambda v: rule(*read(v))))
        return gr.primitive(function)
    if form == "generic rule":
        return gr.grad_from_rule(rule=lambda f, /, *a, **k: rule(a, k, [None]))(function)
    library = gr.RuleLibrary("random")
    head = "_f, " if "/" in parameters else "_f, /, "
    library.rrule(function)(define(head + parameters, lambda v: rule(*read(v), [None])))
    if form == "library":
        return gr.grad_from_rule(library=library)(function)
    return gr.grad_from_rule(of=function, library=library)(define(parameters, None))


def check_call(f, signature, seen, args, kwargs):
    def call(x, where):
        given = [x if i == where else arg for i, arg in enumerate(args)]
        return f(*given, **{k: x if k == where else v for k, v in kwargs.items()})

    places = {**dict(enumerate(args)), **kwargs}
    try:
        # Before Python 3.13, `bind` differs from a real call on such a keyword.
        if any(
            p.kind is p.POSITIONAL_ONLY and n in kwargs for n, p in signature.parameters.items()
        ):
            return 0
        bound = signature.bind(*args, **kwargs)
    except TypeError:
        for where, x in places.items():
            with pytest.raises(TypeError):
                gr.gradient(call)(x, where)
        return 0
    bound.apply_defaults()
    assert f(*args, **kwargs) == weighted(bound.args)
    for where, x in places.items():
        if x not in bound.args:
            with pytest.raises(gr.EscapeError):
                gr.gradient(call)(x, where)
            continue
        expected = weighted(bound.args), bound.args.index(x) + 10
        for _ in range(2):  # the second call may take a shorter path
            seen.clear()
            assert gr.value_and_gradient(call)(x, where) == expected
            assert seen == [(bound.args, bound.kwargs)]
        assert gr.value_and_derivative(call, backend=gr.Forward())(x, where) == expected
    return 1


@pytest.mark.parametrize("form", ["grad", "grad of", "generic rule", "library", "stub"])
def test_a_rule_sees_the_call_as_python_binds_it(form):
    rng, valid = random.Random(form), 0
    for _ in range(60):
        parameters, seen = random_parameters(rng), []
        signature = inspect.signature(define(parameters, None))
        f = declare(form, parameters, signature, seen)
        for _ in range(10):
            args = [100.0 + i for i in range(rng.randint(0, len(signature.parameters) + 1))]
            names = [
                name
                for i, (name, p) in enumerate(signature.parameters.items())
                if rng.random() < (0.7 if i >= len(args) or p.kind is p.KEYWORD_ONLY else 0.05)
            ] + [rng.choice(NAMES)] * (rng.random() < 0.2)
            rng.shuffle(names)
            kwargs = {name: 200.0 + i for i, name in enumerate(names)}
            try:
                valid += check_call(f, signature, seen, args, kwargs)
            except BaseException as error:
                error.add_note(f"def target({parameters}), called with {args}, {kwargs}")
                raise
    assert valid > 100
