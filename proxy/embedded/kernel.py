"""Attention on a GPU that reads the store's keys and values where they lie, slot by slot.

The flash kernels want a path's keys side by side, so each step would first copy every path.
"""

import triton
import triton.language as tl
from torch import Tensor

TILE_BYTES = 1 << 14  # of queries, of keys and of values. Together they fit in any GPU's shared memory


def attend_in_place(
    tiles: Tensor, longest: int, paths: Tensor, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int
) -> Tensor:
    """A tile is up to `longest` consecutive queries on one path, and `paths` has the slots of all paths, end to end.

    A row of `tiles` gives the first query, the number of queries, the path's place, and the first query's depth.
    """
    heads, sharing = keys.shape[1], query.shape[1] // keys.shape[1]
    widths = keys.shape[2], values.shape[2]
    padded = max(16, triton.next_power_of_2(max(widths)))
    step = min(64, TILE_BYTES // (padded * query.itemsize))
    rows = 16 if longest == 1 else step
    output = query.new_empty(*query.shape[:2], widths[1])
    tensors = tiles, paths, query.contiguous(), keys, values, output
    grid = len(tiles), heads, triton.cdiv(longest * sharing, rows)
    stages = 3 if query.itemsize == 2 else 1
    _attend[grid](*tensors, scale, window, heads, sharing, *widths, padded, rows, step, num_stages=stages)
    return output


@triton.jit
def _attend(  # type: ignore[no-untyped-def]
    tiles, paths, query, keys, values, output, scale, window,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    PADDED: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One key head, for some of a tile's rows. A row is one query in one of the heads that share that key head."""
    tile, head, top = tiles + 4 * tl.program_id(0), tl.program_id(1), ROWS * tl.program_id(2)
    first, count, path, depth = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    rows, across = top + tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    tokens = (rows // SHARING)[:, None]
    own, live = ((first + tokens) * HEADS + head) * SHARING + (rows % SHARING)[:, None], tokens < count
    queries = tl.load(query + own * KEY + across, live & (across < KEY), 0.0)

    start = tl.maximum(depth + top // SHARING - window + 1, 0)
    stop = tl.where(top // SHARING < count, depth + tl.minimum(count, tl.cdiv(top + ROWS, SHARING)), 0)
    # The softmax is summed as it goes, relative to the largest score so far.
    largest, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED], tl.float32)
    for at in range(start, stop, STEP):
        depths = at + tl.arange(0, STEP)
        slots = tl.load(paths + path + depths, depths < stop, 0).to(tl.int64)
        theirs, there = (slots * HEADS + head)[:, None], (depths < stop)[:, None]
        key = tl.load(keys + theirs * KEY + across, there & (across < KEY), 0.0)
        value = tl.load(values + theirs * VALUE + across, there & (across < VALUE), 0.0)
        back = depth + tokens - depths[None, :]
        scores = scale * tl.dot(queries, tl.trans(key), input_precision="ieee")
        scores = tl.where((back >= 0) & (back < window), scores, -1e30)
        larger = tl.maximum(largest, tl.max(scores, 1))
        fading, weights = tl.exp(largest - larger), tl.exp(scores - larger[:, None])
        mixed = mixed * fading[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        largest, total = larger, total * fading + tl.sum(weights, 1)
    tl.store(output + own * VALUE + across, mixed / total[:, None], live & (across < VALUE))
