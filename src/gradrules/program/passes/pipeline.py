"""Running the built-in passes, or those that a user gave."""

from collections.abc import Callable, Sequence

from gradrules.errors import ArgumentError, describe
from gradrules.program.passes.dead_code import remove_dead_code
from gradrules.program.passes.simplifying import simplify
from gradrules.program.program import Program
from gradrules.program.rewrite import check_made, form_text

Pass = Callable[[Program], Program]


def run_passes(program: Program, passes: Sequence[Pass]) -> Program:
    if any(step.sealed and not step.keep for step in program):
        program = remove_dead_code(program)  # calls that tracing only tried must never be replayed
    for each in passes:
        name = f"the pass {describe(each)}"
        inputs, forms = (
            list(program.inputs),
            (program.structure, [*map(form_text, program.outputs)]),
        )
        try:
            program = each(program)
        except Exception as error:
            error.add_note(f"gradrules: in {name}")
            raise
        if not isinstance(program, Program):
            raise ArgumentError(f"{name} returned a {type(program).__name__}. Return a Program.")
        check_made(program, name)
        if (program.structure, [*map(form_text, program.outputs)]) != forms or (
            list(map(form_text, program.inputs)) != list(map(form_text, inputs))
        ):
            raise ArgumentError(
                f"{name} changed the shapes or dtypes of the program's inputs or results. Return "
                "a program that takes and gives the same."
            )
    return program


def optimise(program: Program) -> Program:
    """`simplify`, then `remove_dead_code`: what `prepare` runs by default."""
    return remove_dead_code(simplify(program))
