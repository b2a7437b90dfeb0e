"""Between tensors and arrays."""

from typing import Any

import numpy as np
import torch

from gradrules.errors import ArgumentError


def to_array(tensor: Any) -> Any:
    """A view where possible, and a number for a tensor with no axes."""
    try:
        array = tensor.numpy(force=True)
    except TypeError as error:
        raise ArgumentError(
            f"NumPy cannot hold a {tensor.layout} tensor of {tensor.dtype}. Convert it to a dense "
            "float32 or float64 tensor first."
        ) from error
    except RuntimeError as error:
        if "Batching rule" not in str(error):
            raise
        raise ArgumentError(
            "an exported function cannot take the batches of vectorize=True or "
            "is_grads_batched=True. Use torch.func.jacrev or torch.func.vmap."
        ) from error
    return array if array.ndim else array[()]


def to_tensor(array: object, device: object = None) -> Any:
    """Always a copy: torch takes no negative strides, and writes to what it is given."""
    tensor = torch.from_numpy(np.array(array, order="C"))
    return tensor if device is None else tensor.to(device)


def is_differentiable(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())
