"""The keys and values of every cached token, and one forward pass against them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from proxy.embedded.cache import PrefixCache
from trees.attention import Block, MaskedBlocks
from trees.forest import merge
from trees.policy import Policy
from trees.records import Routes, Shown, Tokens
from trees.vision.sight import Sight
from trees.vision.tower import Tower


@dataclass(frozen=True)
class Piece:
    """Work for one forward pass: the last `count` slots of `path` are to be computed."""

    path: Tokens
    count: int
    images: Mapping[int, Shown]

    @property
    def slots(self) -> Tokens:
        return self.path[-self.count :]


class Store:
    def __init__(self, policy: Policy, cache: PrefixCache) -> None:
        self._policy, self._cache = policy, cache
        self.routes: Routes | None = None  # by slot, for a mixture of experts
        self._layers: dict[int, list[Tensor]] = {}
        # The queries of a block read their shared keys once, and waste products on each other's own.
        self._block_queries = 128 if policy.device.type == "cuda" else 16
        if policy.device.type == "cpu" and policy.model.dtype == torch.float32 and torch.get_num_threads() > 1:
            for module in policy.model.modules():
                if type(module) is torch.nn.Linear and module.bias is None:
                    vars(module)["forward"] = partial(_weights_first, module.weight)

    def forward(self, pieces: Sequence[Piece], wanted: Sequence[int]) -> Tensor:
        """Compute and store the pieces, and return the logits that follow the `wanted` slots."""
        policy, cache = self._policy, self._cache
        pieces = sorted(pieces, key=lambda piece: piece.path.tobytes())  # relatives become neighbours
        slots = np.concatenate([piece.slots for piece in pieces])
        places = torch.from_numpy(slots).to(policy.device, torch.long)
        blocks = MaskedBlocks(self._blocks(pieces), policy.device, policy.model.dtype)

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            if layer not in self._layers:
                self._layers[layer] = [new.new_empty(cache.capacity, *new.shape[1:]) for new in (key, value)]
            keys, values = self._layers[layer]
            return blocks(
                layer, query, keys.index_copy_(0, places, key), values.index_copy_(0, places, value), scale, window
            )

        sight = Sight.joined([self._sight(policy.tower, piece) for piece in pieces]) if policy.tower else None
        hidden = policy.hidden(cache.tokens[slots], cache.depths[slots], attend, sight)
        if policy.routing.routers:
            chosen = policy.routing.chosen().cpu().numpy()
            if self.routes is None:
                self.routes = np.zeros((cache.capacity, *chosen.shape[1:]), np.int16)
            self.routes[slots] = chosen
        rows = {slot: row for row, slot in enumerate(slots.tolist())}
        return policy.head(hidden[[rows[slot] for slot in wanted]])

    def forget(self) -> None:
        self._cache.forget()

    def _sight(self, tower: Tower, piece: Piece) -> Sight:
        return Sight.of(tower, merge([self._cache.tokens[piece.path]])[0], len(piece.path) - piece.count, piece.images)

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


def _weights_first(weight: Tensor, states: Tensor) -> Tensor:
    """A linear layer. MKL shares a product with few tokens out among its threads far better this way round."""
    rows = states.flatten(0, -2)
    product = (weight @ rows.T).T.contiguous() if len(rows) <= 64 else rows @ weight.T
    return product.unflatten(0, states.shape[:-1])


def _block(pieces: Sequence[Piece]) -> Block:
    """The paths of a block make a small forest, with slots for tokens."""
    forest, places = merge([piece.path for piece in pieces])
    queries = np.concatenate([place[-piece.count :] for piece, place in zip(pieces, places, strict=True)])
    return Block(forest, queries, np.arange(len(forest.tokens)), forest.tokens)
