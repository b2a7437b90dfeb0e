"""Holding the manual against the code."""

import importlib
import inspect
import re
from pathlib import Path

import gradrules as gr

DOCS = Path(__file__).parents[1] / "docs"


def _without_types(signature, parameters):
    bare = [p.replace(annotation=p.empty) for p in parameters]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return re.sub(r"<module '(\w+)'.*?>", r"\1", text).replace("'", '"')


def entry(name, value):
    """How the reference shows a name. A class that users never call has no signature."""
    if not callable(value) or value is gr.Program:
        return name
    if isinstance(value, type) and issubclass(value, (Exception, gr.Tracked)):
        return name
    signature = inspect.signature(value)
    parameters = signature.parameters.values()
    if value in (gr.grad, gr.grad_from_rule, gr.scalar_rule):  # their other parameter is the def
        options = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
        return f"@{name}{_without_types(signature, options)}"
    return name + _without_types(signature, parameters)


def real_entries(module_name):
    module = importlib.import_module(module_name)
    return sorted(entry(name, getattr(module, name)) for name in module.__all__)


def shown_entries(module_name):
    text = (DOCS / "reference.md").read_text()
    section = text.split(f"\n## {module_name}\n")[1].split("\n## ")[0]
    return sorted(re.findall(r"^\| \[`(.+?)`\]\(.+?\) \| \S.* \|$", section, re.MULTILINE))


def fragments(page, language="py"):
    """A page's blocks in a language. `py` ones need more than the page's own script gives them."""
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
