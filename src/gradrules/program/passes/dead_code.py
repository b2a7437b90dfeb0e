"""Dropping what nothing needs."""

from dataclasses import replace

from gradrules.program.ir import B, Var


def remove_dead_code(program: B) -> B:
    """Drop the steps that neither a result nor a guard needs."""
    needed = {ref for ref in program.outputs if type(ref) is Var}
    steps = []
    for step in reversed(program.steps):
        if step.keep or not needed.isdisjoint(step.outputs):
            needed.update(step.inputs())
            steps.append(step)
    return replace(program, steps=steps[::-1])
