"""Comparing a public module with the names and signatures that are pinned for it."""

import importlib
import inspect
import re


def spelled(function):
    """A signature without annotations, and with `_` for each name that no caller can write."""
    parameters = inspect.signature(function).parameters.values()
    text = str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))[1:-1]
    for p in parameters:
        if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            text = re.sub(rf"\b{p.name}\b", "_", text)
    return re.sub(r"<module '(\w+)'.*?>", r"\1", text)


def check_module(name, pinned):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(pinned)
    members = {name: getattr(module, name) for name in dir(module) if name[0] != "_"}
    assert {name for name in members if not inspect.ismodule(members[name])} == set(pinned)
    found = {name: None if pinned[name] is None else spelled(members[name]) for name in pinned}
    assert found == pinned, found
