"""Invert a chain of invertible functions by walking its program backwards."""

import numpy as np

import gradrules as gr

UNARY = {np.exp: np.log, np.log: np.exp, np.tanh: np.arctanh, np.negative: np.negative}
WITH_CONSTANT = {np.add: np.subtract, np.multiply: np.divide}


def inverse(f, example):
    program = gr.trace(f, example)

    def inverted(y):
        value = program.outputs[0]
        while (step := program.producer(value)) is not None:
            constants = [arg for arg in step.args if isinstance(arg, (int, float))]
            if step.op in UNARY:
                y = UNARY[step.op](y)
            elif step.op in WITH_CONSTANT and constants:
                y = WITH_CONSTANT[step.op](y, *constants)
            else:
                raise ValueError(f"cannot invert {step}")
            (value,) = step.inputs()
        return y

    return inverted


def chain(x):
    return np.exp(2 * np.tanh(x) + 1)


if __name__ == "__main__":
    undo = inverse(chain, 0.0)
    print(undo(chain(0.3)), gr.derivative(undo)(chain(0.3)))
