"""The store on a GPU. A step of one token a reply is replayed as a CUDA graph: launching its kernels from Python
would take several times longer than running them."""

from collections.abc import Sequence
from math import ceil

import numpy as np
import torch
from torch import Tensor

from proxy.embedded.cache import PrefixCache
from proxy.embedded.kernel import attend_in_place
from proxy.embedded.store import Computed, Piece, Store
from trees.policy import Policy
from trees.records import Tokens
from trees.vision.sight import Sight

TILE = 64  # queries


class GpuStore(Store):
    def __init__(self, policy: Policy, cache: PrefixCache) -> None:
        super().__init__(policy, cache)
        self._replays = not policy.tower
        self._make_room(1 << 22)

    def _compute(self, pieces: Sequence[Piece]) -> Computed:
        if not self._replays or any(piece.count > 1 for piece in pieces):
            return self._launch(TILE, self._sight(pieces), *map(self._tensor, self._inputs(pieces)))
        size = 8 if len(pieces) <= 8 else 32 * ceil(len(pieces) / 32)  # so that few graphs are needed
        inputs = self._inputs([*pieces, *[pieces[-1]] * (size - len(pieces))])
        if size not in self._graphs and not self._capture(size, list(map(self._tensor, inputs))):
            self._replays = False
            return self._compute(pieces)
        graph, tensors, computed = self._graphs[size]
        for tensor, array in zip(tensors, inputs, strict=True):
            tensor.copy_(torch.from_numpy(array))
        graph.replay()
        return computed

    def _inputs(self, pieces: Sequence[Piece]) -> list[Tokens]:
        """Puts the paths on the GPU. Returns the tiles, and the tokens with their depths and slots."""
        paths = np.concatenate([piece.path for piece in pieces])
        if len(paths) > len(self._paths):
            self._make_room(2 * len(paths))
        self._paths[: len(paths)].copy_(torch.from_numpy(paths))
        tiles, first, place = list[tuple[int, ...]](), 0, 0
        for piece in pieces:
            count, depth = piece.count, len(piece.path) - piece.count
            tiles += [(first + at, min(TILE, count - at), place, depth + at) for at in range(0, count, TILE)]
            first, place = first + count, place + len(piece.path)
        slots = np.concatenate([piece.slots for piece in pieces])
        return [np.array(tiles, np.int32), np.stack([self._cache.tokens[slots], self._cache.depths[slots], slots])]

    def _launch(self, longest: int, sight: Sight | None, tiles: Tensor, rows: Tensor) -> Computed:
        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            scale, window = scale or query.shape[-1] ** -0.5, window or len(key)
            return attend_in_place(tiles, longest, self._paths, query, key, value, scale, window)

        tokens, depths, slots = rows.long()
        return self._run(tokens, depths, slots, attend, sight)

    def _capture(self, size: int, tensors: list[Tensor]) -> bool:
        """False if the model's Python waits for a result from the GPU, which a graph cannot hold."""
        torch.cuda.set_sync_debug_mode("error")
        try:
            self._launch(1, None, *tensors)
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return False
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), self._pool, capture_error_mode="thread_local"):
            computed = self._launch(1, None, *tensors)
        self._graphs[size] = graph, tensors, computed
        return True

    def _make_room(self, length: int) -> None:
        """A graph holds the address of the paths, so the graphs go with them."""
        self._paths = torch.empty(length, dtype=torch.int32, device=self._policy.device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, list[Tensor], Computed]] = {}
        self._pool = torch.cuda.graph_pool_handle()
