"""Attention in which each token sees only its own path from the root.

Tensors here are [tokens, heads, head size], with no batch dimension.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from inspect import signature
from itertools import pairwise
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from trees.forest import Forest

Indices = NDArray[np.integer]
Block = tuple[Indices, NDArray[np.bool_]]  # the keys of a run of queries, and which query sees which

_HAS_FLASH_ATTN = find_spec("flash_attn") is not None
_TORCH_HAS_GQA = "enable_gqa" in signature(varlen_attn).parameters


class Attention(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor: ...


def forest_attention(forest: Forest, device: torch.device, dtype: torch.dtype) -> Attention:
    if device.type == "cuda" and dtype != torch.float32:  # the flash kernels are for 16 bits only
        bounds = list(pairwise([*forest.starts.tolist(), len(forest.tokens)]))
        return FlashBranches([(stop - start, _keys(forest, start, stop)) for start, stop in bounds], device)
    # Small blocks waste few products on masked keys; large ones copy long paths less often.
    size = max(128, int(forest.depths.max()) // 8)
    blocks = []
    for start, stop in pairwise([*range(0, len(forest.tokens), size), len(forest.tokens)]):
        keys = _keys(forest, start, stop)
        blocks.append((keys, forest.sees(np.arange(start, stop), keys)))
    return MaskedBlocks(blocks, device, dtype)


def _keys(forest: Forest, start: int, stop: int) -> Indices:
    """Depth first, whatever a run of tokens sees before itself lies on the path to its first token."""
    return np.concatenate([forest.ancestors(start), np.arange(start, stop)])


class MaskedBlocks:
    """SDPA, once for each block of consecutive queries."""

    def __init__(self, blocks: Sequence[Block], device: torch.device, dtype: torch.dtype) -> None:
        self._keys = torch.from_numpy(np.concatenate([keys for keys, _ in blocks])).to(device)
        self._key_counts = [len(keys) for keys, _ in blocks]
        self._query_counts = [len(seen) for _, seen in blocks]
        self._masks = [torch.where(torch.from_numpy(seen).to(device), 0.0, -torch.inf).to(dtype) for _, seen in blocks]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        # Key heads become the batch dimension, and each is lent to its query heads without a copy.
        queries = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)
        keys, values = (
            states.index_select(0, self._keys).transpose(0, 1)[:, None].split(self._key_counts, 2)
            for states in (key, value)
        )
        shape = (-1, queries.shape[1], -1, -1)
        outputs = [
            scaled_dot_product_attention(q, k.expand(shape), v.expand(shape), mask, scale=scale).permute(2, 0, 1, 3)
            for q, k, v, mask in zip(queries.split(self._query_counts, 2), keys, values, self._masks, strict=True)
        ]
        return torch.cat(outputs).flatten(1, 2)


class FlashBranches:
    """One variable-length flash-attention call, in which each branch is a sequence.

    A branch's own tokens are the queries and its whole path gives the keys. The kernel aligns its
    causal mask bottom-right, so every query sees all the keys before the branch.
    """

    def __init__(self, branches: Sequence[tuple[int, Indices]], device: torch.device) -> None:
        counts = np.array([(queries, len(keys)) for queries, keys in branches]).T
        offsets = torch.from_numpy(np.pad(counts.cumsum(1), ((0, 0), (1, 0)))).to(device, torch.int32).contiguous()
        self._lengths = (offsets[0], offsets[1], int(counts[0].max()), int(counts[1].max()))
        self._keys = torch.from_numpy(np.concatenate([keys for _, keys in branches])).to(device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        key, value = key[self._keys], value[self._keys]
        if _HAS_FLASH_ATTN:
            from flash_attn import flash_attn_varlen_func

            return flash_attn_varlen_func(query, key, value, *self._lengths, softmax_scale=scale, causal=True)
        if _TORCH_HAS_GQA:
            output = varlen_attn(query, key, value, *self._lengths, scale=scale, window_size=(-1, 0), enable_gqa=True)
        else:  # before torch 2.13 the kernel groups heads without being asked
            output = varlen_attn(query, key, value, *self._lengths, scale=scale, window_size=(-1, 0))
        assert isinstance(output, Tensor)
        return output
