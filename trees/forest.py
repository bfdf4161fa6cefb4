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

    def reach(self, start: int, stop: int) -> NDArray[np.intp]:
        """Depth first, whatever a run of tokens sees before itself lies on the path to its first token."""
        return np.concatenate([self.ancestors(start), np.arange(start, stop)])

    def part(self, start: int, stop: int) -> tuple["Forest", NDArray[np.intp]]:
        """A run of tokens with the path to it, as a forest of its own. And where its tokens lie in this one."""
        places = self.reach(start, stop)
        starts = [0, *np.searchsorted(places, self.starts[(start < self.starts) & (self.starts < stop)])]
        ends = as_tokens(np.searchsorted(places, self.ends[places]))
        return Forest(self.tokens[places], self.depths[places], ends, as_tokens(starts)), places

    def sees(self, queries: NDArray[np.integer], keys: NDArray[np.integer]) -> NDArray[np.bool_]:
        """The attention mask, as [queries, keys]."""
        return (keys <= queries[:, None]) & (queries[:, None] < self.ends[keys])


def depth_first(sequences: Sequence[Tokens]) -> list[int]:
    """An order in which sequences with a common prefix are neighbours."""
    return sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes())


def merge(sequences: Sequence[Tokens], largest_first: bool = False) -> tuple[Forest, list[Tokens]]:
    """The forest of the sequences, and for each of them where its tokens lie in it.

    With `largest_first`, each token's largest subtree follows it at once, so that trunks lie in one piece.
    """
    forest, paths = _merge(sequences, depth_first(sequences))

    def turns(i: int) -> tuple[list[tuple[int, int]], int]:
        sizes = forest.ends[paths[i]] - paths[i]
        forks = np.flatnonzero(np.diff(sizes, prepend=-1) != -1)
        return list(zip((-sizes[forks]).tolist(), paths[i][forks].tolist(), strict=True)), len(sizes)

    return _merge(sequences, sorted(range(len(sequences)), key=turns)) if largest_first else (forest, paths)


def _merge(sequences: Sequence[Tokens], order: list[int]) -> tuple[Forest, list[Tokens]]:
    paths = [as_tokens([])] * len(sequences)
    previous = path = as_tokens([])
    tokens, depths, starts, size = [path], [path], [], 0
    ends = np.empty(sum(map(len, sequences)), np.int32)
    for i in order:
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
