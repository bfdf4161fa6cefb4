"""From rollouts to packs: forests with a loss term for each trained token, shared out among ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import ArrayLike

from trees.forest import Forest, depth_first, merge
from trees.records import Call, Floats, Routes, Shown, Tokens, as_tokens, common_length, images_of, tokens_of
from trees.shown import Keys
from trees.wire import record


@record
class Pack:
    """A forest and its loss terms. Rollouts that sampled the same token each keep their own term."""

    forest: Forest
    positions: Tokens  # the token of the forest after which each target was sampled
    targets: Tokens
    sampler_logprobs: Floats
    advantages: Floats
    weights: Floats  # each term's share of the loss
    order: Tokens  # each term's place among those of the whole batch: by rollout, then by time
    masks: tuple[bytes, ...]  # of allowed tokens, for terms sampled under a grammar
    mask_rows: Tokens  # each term's mask, or -1
    routes: Routes | None = None  # for each token of the forest; -1 where the sampler gave none
    route_conflicts: int = 0  # times that a shared token had been sent to other experts before
    images: tuple[tuple[int, Shown], ...] = ()  # what each negative token of the forest stands for


@dataclass(frozen=True)
class Path:
    """One token sequence of a rollout, and the calls that train along it."""

    inputs: Tokens  # the last sampled token is only ever a target, so it is left out
    calls: list[tuple[Call, int, float]]  # each with the place of its first term in the batch, and its advantage
    weight: float
    images: tuple[Shown, ...] = ()


def paths_of(calls: Sequence[Call], advantage: ArrayLike, share: float, first_term: int = 0) -> list[Path]:
    """The fewest paths that hold each trained call once. The rollout's terms weigh `share` in all.

    `advantage` is one number, or one for each call.
    """
    advantages = np.broadcast_to(advantage, len(calls)).tolist()
    counts = [0 if call.dropped else len(call.output_ids) for call in calls]
    firsts = list(accumulate(counts, initial=first_term))
    leaf_of: dict[int, int] = {}  # call -> a later trained call whose prompt holds the whole of it
    on_path: dict[int, list[tuple[Call, int, float]]] = {}
    for i in reversed(range(len(calls))):
        call = calls[i]
        if counts[i]:
            on_path.setdefault(leaf_of.setdefault(i, i), []).append((call, firsts[i], advantages[i]))
        if i in leaf_of and call.base is not None and call.shared_tokens == calls[call.base].length:
            leaf_of.setdefault(call.base, leaf_of[i])
    return [
        Path(tokens_of(calls, leaf)[:-1], held, share / sum(counts), images_of(calls, leaf))
        for leaf, held in on_path.items()
    ]


def share_out(paths: Sequence[Path], ranks: int, span: float) -> list[list[Path]]:
    """Runs of neighbours, so that subtrees stay together, with the costliest rank as cheap as can be.

    A token at depth d costs 1 + d / `span`. Each rank computes for itself the prefix of its first path.
    """
    inputs, _ = _keyed(paths)
    order = depth_first(inputs)
    ordered = [paths[i] for i in order]
    lengths = np.array([len(path.inputs) for path in ordered], float)
    shared = np.array([0, *(common_length(inputs[a], inputs[b]) for a, b in pairwise(order))], float)[: len(ordered)]
    whole, prefix = (n + n * n / (2 * span) for n in (lengths, shared))

    def cuts(limit: float) -> list[int]:
        starts, load = [], np.inf
        for i in range(len(ordered)):
            load += whole[i] - prefix[i]
            if load > limit:
                starts.append(i)
                load = whole[i]
        return starts

    low, high = whole.max(initial=0), whole.sum() + 1
    while high - low > 1e-3 * high and ranks > 1:
        low, high = (low, middle) if len(cuts(middle := (low + high) / 2)) <= ranks else (middle, high)
    runs = [ordered[start:stop] for start, stop in pairwise([*cuts(high), len(ordered)])]
    return runs + [[]] * (ranks - len(runs))


def pack_of(paths: Sequence[Path]) -> Pack:
    inputs, images = _keyed(paths)
    forest, places = merge(inputs, largest_first=True)
    terms = [(path, place, *call) for path, place in zip(paths, places, strict=True) for call in path.calls]
    calls, masks = [(call, place) for _, place, call, *_ in terms], dict[bytes, int]()
    counts = [len(call.output_ids) for call, _ in calls]

    def mask_rows(call: Call) -> Tokens:
        if not call.allowed:
            return np.full(len(call.output_ids), -1, np.int32)
        return as_tokens([masks.setdefault(mask, len(masks)) for mask in call.allowed.unpacked()])[call.allowed.rows]

    def joined(parts: list[np.ndarray], dtype: type = np.int32) -> np.ndarray:
        return np.concatenate([np.empty(0, dtype), *parts], dtype=dtype)

    rows = joined([mask_rows(call) for call, _ in calls])
    return Pack(
        forest,
        joined([place[call.prompt_length - 1 : call.length - 1] for call, place in calls]),
        joined([call.output_ids for call, _ in calls]),
        joined([call.logprobs for call, _ in calls], np.float32),
        np.repeat(np.array([advantage for *_, advantage in terms], np.float32), counts),
        np.repeat(np.array([path.weight for path, *_ in terms], np.float32), counts),
        joined([first + np.arange(len(call.output_ids)) for *_, call, first, _ in terms]),
        tuple(masks),
        rows,
        *_routes(len(forest.tokens), calls),
        images=tuple(images.items()),
    )


def _keyed(paths: Sequence[Path]) -> tuple[list[Tokens], dict[int, Shown]]:
    keys = Keys()
    keyed = [keys.keyed(path.inputs, path.images) for path in paths]
    return [tokens for tokens, _ in keyed], {key: shown for _, images in keyed for key, shown in images.items()}


def _routes(size: int, calls: Sequence[tuple[Call, Tokens]]) -> tuple[Routes | None, int]:
    """A token is computed once, so where calls disagree about its experts, the newest weights decide."""
    routes, conflicts = None, 0
    for call, place in sorted(calls, key=lambda pair: pair[0].versions[-1]):
        if call.routes is not None:
            routes = np.full((size, *call.routes.shape[1:]), -1, np.int16) if routes is None else routes
            at, new = place[call.length - 1 - len(call.routes) : call.length - 1], np.sort(call.routes)
            conflicts += int(((routes[at] != new) & (routes[at] >= 0)).any((1, 2)).sum())
            routes[at] = new
    return routes, conflicts
