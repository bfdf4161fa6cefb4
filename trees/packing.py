"""From rollouts to packs: forests with a loss term for each trained token, shared out among ranks.

A forest grows from the differences that calls are stored as. To spell each call out would take time and memory
in the square of a rollout's length.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from trees.forest import Forest, Node
from trees.records import Call, Floats, Routes, Shown, Tokens, as_tokens
from trees.shown import Keys
from trees.wire import record

TERMS = ("positions", "targets", "sampler_logprobs", "advantages", "weights", "order", "mask_rows")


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

    @cached_property
    def shown(self) -> dict[int, Shown]:
        return dict(self.images)

    def part(self, start: int, stop: int) -> "Pack":
        """The terms at a run of its tokens, with only what they need."""
        forest, places = self.forest.part(start, stop) if start < stop else (Node().lay_out(), np.arange(0))
        own = (start <= self.positions) & (self.positions < stop)
        terms = {name: getattr(self, name)[own] for name in TERMS}
        terms["positions"] -= stop - len(places)
        used = np.union1d(terms["mask_rows"], [-1])
        terms["mask_rows"] = as_tokens(np.searchsorted(used, terms["mask_rows"]) - 1)
        return replace(
            self,
            forest=forest,
            masks=tuple(self.masks[row] for row in used[1:]),
            routes=None if self.routes is None else self.routes[places],
            images=tuple((key, self.shown[key]) for key in np.unique(forest.tokens[forest.tokens < 0]).tolist()),
            **terms,
        )


@dataclass(frozen=True)
class Placed:
    """A call that trains, with the path to its last input. Its last sampled token is only ever a target."""

    call: Call
    end: Node
    advantage: float
    weight: float


def pack_of(rollouts: Iterable[tuple[Sequence[Call], ArrayLike]], share: float = 1.0, first_term: int = 0) -> Pack:
    """Each rollout is its calls, and one advantage or one for each call. Its terms weigh `share` in all."""
    root, keys, images, masks = Node(), Keys(), dict[int, Shown](), dict[bytes, int]()
    placed = list[Placed]()
    for calls, advantage in rollouts:
        advantages, tokens = np.broadcast_to(advantage, len(calls)).tolist(), sum(call.trained for call in calls)
        for i, end in _grow(root, calls, keys, images):
            placed.append(Placed(calls[i], end, advantages[i], share / tokens))
    forest, counts = root.lay_out(), [one.call.trained for one in placed]

    def mask_rows(call: Call) -> Tokens:
        if not call.allowed:
            return np.full(call.trained, -1, np.int32)
        return as_tokens([masks.setdefault(mask, len(masks)) for mask in call.allowed.unpacked()])[call.allowed.rows]

    def joined(parts: list[np.ndarray], dtype: type = np.int32) -> np.ndarray:
        return np.concatenate([np.empty(0, dtype), *parts], dtype=dtype)

    rows = joined([mask_rows(one.call) for one in placed])
    return Pack(
        forest,
        joined([one.end.places(one.call.trained) for one in placed]),
        joined([one.call.output_ids for one in placed]),
        joined([one.call.logprobs for one in placed], np.float32),
        np.repeat(np.array([one.advantage for one in placed], np.float32), counts),
        np.repeat(np.array([one.weight for one in placed], np.float32), counts),
        np.arange(first_term, first_term + sum(counts), dtype=np.int32),
        tuple(masks),
        rows,
        *_routes(len(forest.tokens), placed),
        images=tuple(images.items()),
    )


def leaves_of(calls: Sequence[Call]) -> list[Call]:
    """The trained calls that no later one goes on from. Each ends a token sequence of its own."""
    return [call for call, needed in zip(calls, _needed(calls), strict=True) if call.trained and needed < call.length]


def share_out(pack: Pack, ranks: int, span: float) -> list[Pack]:
    """Runs of whole branches, so that subtrees stay together, with the costliest rank as cheap as can be.

    A token at depth d costs 1 + d / `span`. Each rank computes for itself the path to its first branch.
    """
    if ranks == 1:
        return [pack]
    bounds = np.array([*pack.forest.starts.tolist(), len(pack.forest.tokens)])
    depths = pack.forest.depths[bounds[:-1]].astype(float)
    prefix, whole = (n + n * n / (2 * span) for n in (depths, depths + np.diff(bounds)))
    before = np.append(0, np.cumsum(whole - prefix))

    def cuts(limit: float) -> list[int]:
        found = [0]
        while len(found) <= ranks and (first := found[-1]) < len(whole):
            found.append(int(np.searchsorted(before, before[first] + limit - prefix[first], "right")) - 1)
        return found + found[-1:] * (ranks + 1 - len(found))

    low, high = whole.max(initial=0), before[-1] + 1
    while high - low > 1e-3 * max(high, 1):
        low, high = (low, middle) if cuts(middle := (low + high) / 2)[-1] == len(whole) else (middle, high)
    return [pack.part(start, stop) for start, stop in pairwise(bounds[cuts(high)].tolist())]


def _needed(calls: Sequence[Call]) -> list[int]:
    """How many of each call's tokens are inputs, to itself or to a call that is stored against it."""
    needed = [call.length - 1 if call.trained else 0 for call in calls]
    for i in reversed(range(len(calls))):
        if (base := calls[i].base) is not None:
            needed[base] = max(needed[base], min(needed[i], calls[i].shared_tokens))
    return needed


def _grow(root: Node, calls: Sequence[Call], keys: Keys, images: dict[int, Shown]) -> Iterator[tuple[int, Node]]:
    """Add a rollout to the forest, and its images to `images`. Yields each call that trains, and its inputs."""
    ends: list[Node] = []
    for call, needed in zip(calls, _needed(calls), strict=True):
        end = root if call.base is None or not needed else ends[call.base].prefix(min(needed, call.shared_tokens))
        if needed > end.length:
            own, found = keys.keyed(np.concatenate([call.new_tokens, call.output_ids]), call.new_images, end.length)
            end = end.extended(own[: needed - end.length])
            images |= found
        if call.trained:
            yield len(ends), end.prefix(call.length - 1)
        ends.append(end)


def _routes(size: int, placed: Sequence[Placed]) -> tuple[Routes | None, int]:
    """A token is computed once, so where calls disagree about its experts, the newest weights decide."""
    routes, conflicts = None, 0
    for one in sorted(placed, key=lambda one: one.call.versions[-1]):
        if (own := one.call.routes) is not None:
            routes = np.full((size, *own.shape[1:]), -1, np.int16) if routes is None else routes
            at, new = one.end.places(len(own)), np.sort(own)
            conflicts += int(((routes[at] != new) & (routes[at] >= 0)).any((1, 2)).sum())
            routes[at] = new
    return routes, conflicts
