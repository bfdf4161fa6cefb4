"""Weights as NumPy arrays, which Ray hands between processes through shared memory with no copy."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Arrays = dict[str, NDArray[Any]]  # NumPy has no bfloat16, so int16 stands for it


def to_arrays(weights: "dict[str, Tensor]") -> Arrays:
    import torch

    return {name: (w.view(torch.int16) if w.dtype == torch.bfloat16 else w).numpy() for name, w in weights.items()}


def from_arrays(arrays: Arrays) -> "dict[str, Tensor]":
    import torch

    with warnings.catch_warnings(action="ignore"):  # shared memory is read-only, and is only read
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return {name: t.view(torch.bfloat16) if arrays[name].dtype == np.int16 else t for name, t in tensors.items()}
