"""The output head, run at trained positions only and a chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from trees.packing import Pack
from trees.policy import restrict


@dataclass(frozen=True)
class Chunk:
    """Some of a pack's trained positions, and all the terms at them."""

    positions: Tensor  # in the forest, each once for each mask of allowed tokens that it was sampled under
    terms: Tensor  # in the pack's arrays
    rows: Tensor  # for each term, its place in `positions`
    targets: Tensor
    masks: list[bytes | None]

    def logprobs(self, head: nn.Module, hidden: Tensor, temperature: float) -> Tensor:
        """`hidden` holds the states at `positions`."""
        logits = restrict(head(hidden).float(), self.masks)
        return (logits if temperature == 1 else logits / temperature).log_softmax(-1)[self.rows, self.targets]


def chunks_of(pack: Pack, size: int, device: torch.device) -> Iterator[Chunk]:
    (positions, mask_rows), rows = np.unique([pack.positions, pack.mask_rows], axis=1, return_inverse=True)
    for start in range(0, len(positions), size):
        terms = np.flatnonzero((start <= rows) & (rows < start + size))
        arrays = positions[start : start + size], terms, rows[terms] - start, pack.targets[terms]
        at, terms_at, rows_at, targets = (torch.tensor(array, dtype=torch.long, device=device) for array in arrays)
        masks = [pack.masks[row] if row >= 0 else None for row in mask_rows[start : start + size]]
        yield Chunk(at, terms_at, rows_at, targets, masks)
