"""Attention in which each token sees only its own path from the root.

Tensors here are [tokens, heads, head size], with no batch dimension. With a `window`, a token sees
only that many tokens of its path, itself among them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention

from trees.forest import Forest

Indices = NDArray[np.integer]

LARGEST_HEAD = 256  # that the flash kernels take
_TORCH_HAS_GQA = "enable_gqa" in signature(varlen_attn).parameters


class Attention(Protocol):
    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor: ...


@dataclass(frozen=True)
class Block:
    """Some tokens of a forest as queries, and the tokens that they might see."""

    forest: Forest
    queries: Indices
    keys: Indices
    rows: Indices  # where each of `keys` lies among the keys and values

    def masked(self, window: int | None) -> tuple[Indices, NDArray[np.bool_]]:
        seen, depths = self.forest.sees(self.queries, self.keys), self.forest.depths
        if not window:
            return self.rows, seen
        seen &= depths[self.queries, None] - depths[self.keys] < window
        return self.rows[used := seen.any(0)], seen[:, used]


def forest_attention(forest: Forest, device: torch.device, dtype: torch.dtype, first: int = 0) -> Attention:
    """The tokens before `first` are one path, whose keys and values are given but which has no queries."""
    # The flash kernels are for 16 bits only, on Ampere or later.
    if device.type == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8:
        bounds = pairwise([first, *forest.starts[forest.starts > first].tolist(), len(forest.tokens)])
        return FlashBranches([(stop - start, forest.reach(start, stop)) for start, stop in bounds], device)
    # Small blocks waste few products on masked keys; large ones copy long paths less often.
    count = -((first - len(forest.tokens)) // max(128, int(forest.depths.max()) // 8))
    bounds = pairwise(np.linspace(first, len(forest.tokens), count + 1).round().astype(int).tolist())
    reaches = ((np.arange(start, stop), forest.reach(start, stop)) for start, stop in bounds)
    return MaskedBlocks([Block(forest, queries, keys, keys) for queries, keys in reaches], device, dtype)


class _Gather(torch.autograd.Function):
    """Rows by index. A shared key gets gradients from many branches, and they are summed in float32."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.shape = rows, states.shape
        return states.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.rows, grad.float()).to(grad.dtype), None


class MaskedBlocks:
    """SDPA, once for each block of consecutive queries."""

    def __init__(self, blocks: Sequence[Block], device: torch.device, dtype: torch.dtype) -> None:
        self._blocks, self._device, self._dtype = blocks, device, dtype
        self._by_window: dict[int | None, tuple[Tensor, list[Tensor]]] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        sharing = query.shape[1] // key.shape[1]
        if window not in self._by_window:
            self._by_window[window] = self._masks(window, sharing)
        rows, masks = self._by_window[window]
        # The heads that share a key head pass for so many more queries, so its keys are read once for all of them.
        queries = query.unflatten(1, (-1, sharing)).transpose(0, 1).flatten(1, 2)[None].split(list(map(len, masks)), 2)
        keys, values = (
            _Gather.apply(states, rows).transpose(0, 1)[None].split([mask.shape[1] for mask in masks], 2)
            for states in (key, value)
        )
        outputs = [
            scaled_dot_product_attention(*block, scale=scale)[0].unflatten(1, (-1, sharing)).transpose(0, 1)
            for block in zip(queries, keys, values, masks, strict=True)
        ]
        return torch.cat(outputs).flatten(1, 2)

    def _masks(self, window: int | None, sharing: int) -> tuple[Tensor, list[Tensor]]:
        rows, seen = zip(*(block.masked(window) for block in self._blocks), strict=True)
        masks = (torch.where(torch.from_numpy(one).to(self._device), 0.0, -torch.inf).to(self._dtype) for one in seen)
        return torch.from_numpy(np.concatenate(rows)).to(self._device), [m.repeat_interleave(sharing, 0) for m in masks]


class FlashBranches:
    """One variable-length flash-attention call, in which each branch is a sequence.

    A branch's own tokens are the queries and its whole path gives the keys. The kernel aligns its
    causal mask bottom-right, so every query sees all the keys before the branch.
    """

    def __init__(self, branches: Sequence[tuple[int, Indices]], device: torch.device) -> None:
        counts = np.array([(queries, len(keys)) for queries, keys in branches]).T
        offsets = torch.from_numpy(np.pad(counts.cumsum(1), ((0, 0), (1, 0)))).to(device, torch.int32).contiguous()
        self._lengths = (offsets[0], offsets[1], int(counts[0].max()), int(counts[1].max()))
        self._rows = torch.from_numpy(np.concatenate([keys for _, keys in branches])).to(device)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        # The kernels take one head size, in eights. Latent attention, as in DeepSeek, has smaller values than keys.
        scale, width = scale or query.shape[-1] ** -0.5, value.shape[-1]
        size = 8 * math.ceil(max(query.shape[-1], width) / 8)
        query, key, value = (pad(x, (0, size - x.shape[-1])) if x.shape[-1] < size else x for x in (query, key, value))
        inputs = query, _Gather.apply(key, self._rows), _Gather.apply(value, self._rows), *self._lengths
        reach = (window - 1 if window else -1, 0)
        grouped: Any = {"enable_gqa": True} if _TORCH_HAS_GQA else {}  # before 2.13, torch groups heads unasked
        output: Any = varlen_attn(*inputs, scale=scale, window_size=reach, **grouped)
        return output[..., :width].contiguous()
