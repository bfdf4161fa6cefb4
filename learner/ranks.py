"""The learner's processes. With one, nothing here communicates."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def join(rank: int, count: int, address: str, device: torch.device, patience: float) -> None:
    if count > 1:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, address, timedelta(seconds=patience), count, rank)


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def gathered[T](value: T) -> list[T]:
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def summed(values: Tensor) -> Tensor:
    if count() > 1:
        dist.all_reduce(values)
    return values


def whole(tensor: Any) -> Tensor:
    """All of a tensor that may be sharded. Every rank must ask."""
    return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()


def like(value: Tensor, tensor: Any) -> Tensor:
    """A whole `value`, placed and sharded as `tensor` is."""
    if not hasattr(tensor, "full_tensor"):
        return value.to(tensor.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, tensor.device_mesh, tensor.placements, src_data_rank=None)
