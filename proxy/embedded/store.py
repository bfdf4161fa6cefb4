"""The keys and values of every cached token, and one forward pass against them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from proxy.embedded.cache import PrefixCache
from trees.attention import Attention, Block, MaskedBlocks
from trees.forest import merge
from trees.policy import Policy
from trees.records import Routes, Shown, Tokens
from trees.vision.sight import Sight

BLOCK_QUERIES = 16  # The queries of a block read their shared keys once, and waste products on each other's own
Computed = tuple[Tensor, Tensor | None]  # for each token, its last hidden state, and the experts that it chose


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
        if policy.device.type == "cpu" and policy.model.dtype == torch.float32 and torch.get_num_threads() > 1:
            for module in policy.model.modules():
                if type(module) is torch.nn.Linear and module.bias is None:
                    vars(module)["forward"] = partial(_weights_first, module.weight)

    def forward(self, pieces: Sequence[Piece], wanted: Sequence[int]) -> Tensor:
        """Compute and store the pieces, and return the logits that follow the `wanted` slots."""
        pieces = sorted(pieces, key=lambda piece: piece.path.tobytes())  # relatives become neighbours
        slots = np.concatenate([piece.slots for piece in pieces])
        hidden, chosen = self._compute(pieces)
        if chosen is not None:
            if self.routes is None:
                self.routes = np.zeros((self._cache.capacity, *chosen.shape[1:]), np.int16)
            self.routes[slots] = chosen[: len(slots)].cpu().numpy()
        rows = {slot: row for row, slot in enumerate(slots.tolist())}
        return self._policy.head(hidden[[rows[slot] for slot in wanted]])

    def forget(self) -> None:
        self._cache.forget()

    def _compute(self, pieces: Sequence[Piece]) -> Computed:
        slots = np.concatenate([piece.slots for piece in pieces])
        tokens, depths, places = map(self._tensor, (self._cache.tokens[slots], self._cache.depths[slots], slots))
        blocks = MaskedBlocks(_blocks(pieces), self._policy.device, self._policy.model.dtype)
        return self._run(tokens, depths, places.long(), blocks, self._sight(pieces))

    def _run(
        self, tokens: Tensor, depths: Tensor, slots: Tensor, attention: Attention, sight: Sight | None
    ) -> Computed:
        """`attention` is given all the stored keys and values."""

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            if layer not in self._layers:
                self._layers[layer] = [new.new_empty(self._cache.capacity, *new.shape[1:]) for new in (key, value)]
            keys, values = self._layers[layer]
            return attention(
                layer, query, keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value), scale, window
            )

        routing = self._policy.routing
        return self._policy.hidden(tokens, depths, attend, sight), routing.chosen() if routing.routers else None

    def _sight(self, pieces: Sequence[Piece]) -> Sight | None:
        if not (tower := self._policy.tower):
            return None
        paths = ((merge([self._cache.tokens[piece.path]])[0], piece) for piece in pieces)
        return Sight.joined([Sight.of(tower, path, len(p.path) - p.count, p.images) for path, p in paths])

    def _tensor(self, array: Tokens) -> Tensor:
        return torch.from_numpy(array).to(self._policy.device)


def _weights_first(weight: Tensor, states: Tensor) -> Tensor:
    """A linear layer. MKL shares a product with few tokens out among its threads far better this way round."""
    rows = states.flatten(0, -2)
    product = (weight @ rows.T).T.contiguous() if len(rows) <= 64 else rows @ weight.T
    return product.unflatten(0, states.shape[:-1])


def _blocks(pieces: Sequence[Piece]) -> list[Block]:
    groups: list[list[Piece]] = []
    room = 0
    for piece in pieces:
        if room < piece.count:
            groups.append([])
            room = BLOCK_QUERIES
        groups[-1].append(piece)
        room -= piece.count
    return [_block(group) for group in groups]


def _block(pieces: Sequence[Piece]) -> Block:
    """The paths of a block make a small forest, with slots for tokens."""
    forest, places = merge([piece.path for piece in pieces])
    queries = np.concatenate([place[-piece.count :] for piece, place in zip(pieces, places, strict=True)])
    return Block(forest, queries, np.arange(len(forest.tokens)), forest.tokens)
