"""The keys and values of every cached token, and one forward pass against them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from proxy.embedded.cache import PrefixCache
from trees.attention import Block, MaskedBlocks
from trees.forest import merge
from trees.policy import Policy
from trees.records import Tokens


@dataclass(frozen=True)
class Piece:
    """Work for one forward pass: the last `count` slots of `path` are to be computed."""

    path: Tokens
    count: int

    @property
    def slots(self) -> Tokens:
        return self.path[-self.count :]


def bytes_per_token(policy: Policy) -> int:
    config = policy.model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * config.num_hidden_layers * heads * size * policy.model.dtype.itemsize


class Store:
    def __init__(self, policy: Policy, cache: PrefixCache) -> None:
        self._policy, self._cache = policy, cache
        self._layers: dict[int, list[Tensor]] = {}
        # The queries of a block read their shared keys once, and waste products on each other's own.
        self._block_queries = 128 if policy.device.type == "cuda" else 16

    def forward(self, pieces: Sequence[Piece], wanted: Sequence[int]) -> Tensor:
        """Compute and store the pieces, and return the logits that follow the `wanted` slots."""
        policy, cache = self._policy, self._cache
        pieces = sorted(pieces, key=lambda piece: piece.path.tobytes())  # relatives become neighbours
        slots = np.concatenate([piece.slots for piece in pieces])
        places = torch.from_numpy(slots).to(policy.device, torch.long)
        blocks = MaskedBlocks(self._blocks(pieces), policy.device, policy.model.dtype)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            if layer not in self._layers:
                self._layers[layer] = [new.new_empty(cache.capacity, *new.shape[1:]) for new in (key, value)]
            keys, values = self._layers[layer]
            return blocks(layer, query, keys.index_copy_(0, places, key), values.index_copy_(0, places, value), scale)

        hidden = policy.hidden(cache.tokens[slots], cache.depths[slots], attend)
        rows = {slot: row for row, slot in enumerate(slots.tolist())}
        return policy.head(hidden[[rows[slot] for slot in wanted]])

    def _blocks(self, pieces: Sequence[Piece]) -> list[Block]:
        groups: list[list[Piece]] = []
        room = 0
        for piece in pieces:
            if room < piece.count:
                groups.append([])
                room = self._block_queries
            groups[-1].append(piece)
            room -= piece.count
        return [_block(group) for group in groups]


def _block(pieces: Sequence[Piece]) -> Block:
    """The paths of a block make a small forest, with slots for tokens."""
    forest, places = merge([piece.path for piece in pieces])
    queries = np.concatenate([place[-piece.count :] for piece, place in zip(pieces, places, strict=True)])
    return forest.tokens, forest.sees(queries, np.arange(len(forest.tokens)))
