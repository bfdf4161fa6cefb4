"""The output head, run at trained positions only and a chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from trees.packing import Pack


@dataclass(frozen=True)
class Chunk:
    """Some of a pack's trained positions, and all the terms at them."""

    positions: Tensor  # in the forest, each once
    terms: Tensor  # in the pack's arrays
    rows: Tensor  # for each term, its place in `positions`
    targets: Tensor

    def logprobs(self, head: nn.Module, hidden: Tensor, temperature: float) -> Tensor:
        """`hidden` holds the states at `positions`."""
        logits = head(hidden).float()
        return (logits if temperature == 1 else logits / temperature).log_softmax(-1)[self.rows, self.targets]


def chunks_of(pack: Pack, size: int, device: torch.device) -> Iterator[Chunk]:
    positions, rows = np.unique(pack.positions, return_inverse=True)
    for start in range(0, len(positions), size):
        terms = np.flatnonzero((start <= rows) & (rows < start + size))
        arrays = positions[start : start + size], terms, rows[terms] - start, pack.targets[terms]
        yield Chunk(*(torch.tensor(array, dtype=torch.long, device=device) for array in arrays))
