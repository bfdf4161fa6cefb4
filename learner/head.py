"""What a network gives for each term: a log-probability, or a critic's value. Only trained positions are run."""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trees.packing import Pack
from trees.policy import restrict

Terms = NDArray[np.intp]  # places in a pack's arrays


class Logprobs(nn.Module):
    def __init__(self, head: nn.Module, temperature: float, chunk_size: int) -> None:
        super().__init__()
        self.head, self.temperature, self.chunk_size = head, temperature, chunk_size

    def forward(self, hidden: Tensor, pack: Pack, terms: Terms, start: int, held: bool) -> Tensor:
        """`hidden` holds the states of the forest's tokens from `start` on.

        Logits are computed once for each position and mask, a chunk at a time. Unless the backward pass
        follows at once on a single chunk, they are dropped, and computed again there.
        """
        pairs = [pack.positions[terms] - start, pack.mask_rows[terms]]
        (positions, mask_rows), rows = np.unique(pairs, axis=1, return_inverse=True)
        longs = partial(torch.tensor, dtype=torch.long, device=hidden.device)
        logprobs = hidden.new_zeros(len(terms), dtype=torch.float32)
        dropping = torch.is_grad_enabled() and (held or len(positions) > self.chunk_size)
        run = partial(checkpoint, self._chunk, use_reentrant=False) if dropping else self._chunk
        # With no terms there is still one empty chunk, so that every pass touches the same weights.
        for number, states in enumerate(hidden[longs(positions)].split(self.chunk_size)):
            first = number * self.chunk_size
            own = np.flatnonzero((first <= rows) & (rows < first + len(states)))
            masks = [pack.masks[row] if row >= 0 else None for row in mask_rows[first : first + len(states)]]
            logprobs[longs(own)] = run(states, masks, longs(rows[own] - first), longs(pack.targets[terms[own]]))
        return logprobs

    def _chunk(self, states: Tensor, masks: list[bytes | None], rows: Tensor, targets: Tensor) -> Tensor:
        logits = restrict(self.head(states).float(), masks)
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)[rows, targets]


class Values(nn.Module):
    """The value of the state in which each token was sampled. It starts at 0."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(1))

    def forward(self, hidden: Tensor, pack: Pack, terms: Terms, start: int, held: bool) -> Tensor:
        states = hidden[torch.tensor(pack.positions[terms] - start, dtype=torch.long, device=hidden.device)].float()
        # A state has a mean square of 1 here, whatever the model, so one learning rate suits them all.
        return nn.functional.rms_norm(states, states.shape[1:]) @ self.weight.float() + self.bias.float()
