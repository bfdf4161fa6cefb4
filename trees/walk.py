"""Cut a forest into passes, so that every token is computed once and memory follows the longest path.

    a b c ... p            (0,)      held: run forward, and its keys and values are kept
              |- q r s     (0, 0)    these see the held keys, and send their gradients to them
              |- t u       (0, 0)
              '- v w x     (0, 1)    after the last of them, the held pass runs backward

A pass is a run of the depth-first layout. Its address says which held passes it lies below.
"""

from itertools import pairwise

import numpy as np

from trees.forest import Forest

Address = tuple[int, ...]
Passes = dict[Address, range]

COPIED_KEYS = 16  # times the size of a pass. Attention gathers a copy of each branch's path


def plan_walk(forest: Forest, size: int) -> Passes:
    """No pass has more than `size` tokens. One is either whole subtrees, or a piece of a single path."""
    passes, held, address, start = Passes(), list[int](), [0], 0
    while start < len(forest.tokens):
        end = int(forest.ends[start])
        stop = _subtrees(forest, start, size) if end - start <= size else _trunk(forest, start, size)
        passes[tuple(address)] = range(start, stop)
        if stop < end:
            held.append(end)
            address.append(-1)
        while held and held[-1] <= stop:
            held.pop()
            address.pop()
        address[-1] += 1
        start = stop
    return passes


def plan_paths(forest: Forest) -> Passes:
    """One branch a pass, and nothing held: for a model that must compute each path from its root."""
    bounds = pairwise([*forest.starts.tolist(), len(forest.tokens)])
    return {(number,): range(start, stop) for number, (start, stop) in enumerate(bounds)}


def _subtrees(forest: Forest, start: int, size: int) -> int:
    stop, copied = int(forest.ends[start]), 0
    while stop < len(forest.tokens) and forest.ends[stop] - start <= size and copied <= COPIED_KEYS * size:
        stop, copied = int(forest.ends[stop]), copied + int(forest.depths[stop])
    return stop


def _trunk(forest: Forest, start: int, size: int) -> int:
    """Down the first, and largest, branch. It goes on past side branches that will each fit in a pass."""
    ends, depths = forest.ends[start : start + size + 1], forest.depths[start : start + size + 1]
    breaks = np.flatnonzero((np.diff(depths) != 1) | (-np.diff(ends) > size))
    return start + (int(breaks[0]) + 1 if len(breaks) else size)
