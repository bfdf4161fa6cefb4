"""Token sequences merged into a forest, in which every shared prefix stands once.

    sequences          tokens   a b c d e f      laid out depth first
    a b c d            depths   0 1 2 3 2 1      each token's position
    a b e              ends     6 5 4 4 5 6      where each token's subtree ends
    a f                starts   0       4 5      where each branch begins

Token i sees token j if j <= i < ends[j].
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trees.records import Tokens, as_tokens, common_length
from trees.wire import record


@record
class Forest:
    tokens: Tokens
    depths: Tokens
    ends: Tokens
    starts: Tokens

    def ancestors(self, index: int) -> NDArray[np.intp]:
        """The tokens before `index` on its path from the root."""
        return np.flatnonzero(self.ends[:index] > index)

    def sees(self, queries: NDArray[np.integer], keys: NDArray[np.integer]) -> NDArray[np.bool_]:
        """The attention mask, as [queries, keys]."""
        return (keys <= queries[:, None]) & (queries[:, None] < self.ends[keys])


def depth_first(sequences: Sequence[Tokens]) -> list[int]:
    """An order in which sequences with a common prefix are neighbours."""
    return sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes())


def merge(sequences: Sequence[Tokens]) -> tuple[Forest, list[Tokens]]:
    """The forest of the sequences, and for each of them where its tokens lie in it."""
    paths = [as_tokens([])] * len(sequences)
    previous = path = as_tokens([])
    tokens, depths, starts, size = [], [], [], 0
    ends = np.empty(sum(map(len, sequences)), np.int32)
    for i in depth_first(sequences):
        sequence = sequences[i]
        shared = common_length(previous, sequence)
        new = len(sequence) - shared
        if new and (shared < len(previous) or not size):
            starts.append(size)
        ends[path[shared:]] = size
        path = paths[i] = np.concatenate([path[:shared], np.arange(size, size + new, dtype=np.int32)])
        tokens.append(sequence[shared:])
        depths.append(np.arange(shared, len(sequence), dtype=np.int32))
        previous, size = sequence, size + new
    ends[path] = size
    return Forest(np.concatenate(tokens), np.concatenate(depths), ends[:size].copy(), as_tokens(starts)), paths
