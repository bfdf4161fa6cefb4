"""From rollouts to packs: forests that fit in memory, with a loss term for each trained token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trees.forest import Forest, depth_first, merge
from trees.records import Call, Floats, Tokens, as_tokens, common_length, tokens_of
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
    masks: tuple[bytes, ...]  # of allowed tokens, for terms sampled under a grammar
    mask_rows: Tokens  # each term's mask, or -1


@dataclass(frozen=True)
class Path:
    """One token sequence of a rollout, and the calls that train along it."""

    inputs: Tokens  # the last sampled token is only ever a target, so it is left out
    calls: list[Call]
    advantage: float
    weight: float


def paths_of(calls: Sequence[Call], advantage: float, share: float) -> list[Path]:
    """The fewest paths that hold each trained call once. The rollout's terms weigh `share` in all."""
    leaf_of: dict[int, int] = {}  # call -> a later trained call whose prompt holds the whole of it
    on_path: dict[int, list[Call]] = {}
    for i in reversed(range(len(calls))):
        call = calls[i]
        if not call.dropped and len(call.output_ids):
            on_path.setdefault(leaf_of.setdefault(i, i), []).append(call)
        if i in leaf_of and call.base is not None and call.shared_tokens == calls[call.base].length:
            leaf_of.setdefault(call.base, leaf_of[i])
    trained = sum(len(call.output_ids) for held in on_path.values() for call in held)
    return [Path(tokens_of(calls, leaf)[:-1], held, advantage, share / trained) for leaf, held in on_path.items()]


def pack_paths(paths: Sequence[Path], budget: int) -> Iterator[Pack]:
    """Cut the batch's forest into packs of at most `budget` tokens. A longer path is a pack by itself."""
    members: list[Path] = []
    size = 0
    for i in depth_first([path.inputs for path in paths]):
        inputs = paths[i].inputs
        new = len(inputs) - (common_length(members[-1].inputs, inputs) if members else 0)
        if members and new and size + new > budget:
            yield _pack(members)
            members, size, new = [], 0, len(inputs)
        members.append(paths[i])
        size += new
    if members:
        yield _pack(members)


def _pack(paths: Sequence[Path]) -> Pack:
    forest, places = merge([path.inputs for path in paths])
    terms = [(path, place, call) for path, place in zip(paths, places, strict=True) for call in path.calls]
    counts = [len(call.output_ids) for _, _, call in terms]
    masks: dict[bytes, int] = {}

    def mask_rows(call: Call) -> Tokens:
        if not call.allowed:
            return np.full(len(call.output_ids), -1, np.int32)
        return as_tokens([masks.setdefault(mask, len(masks)) for mask in call.allowed.unpacked()])[call.allowed.rows]

    rows = np.concatenate([mask_rows(call) for _, _, call in terms])
    return Pack(
        forest,
        positions=np.concatenate([place[call.prompt_length - 1 : call.length - 1] for _, place, call in terms]),
        targets=np.concatenate([call.output_ids for _, _, call in terms]),
        sampler_logprobs=np.concatenate([call.logprobs for _, _, call in terms]),
        advantages=np.repeat(np.array([path.advantage for path, _, _ in terms], np.float32), counts),
        weights=np.repeat(np.array([path.weight for path, _, _ in terms], np.float32), counts),
        masks=tuple(masks),
        mask_rows=rows,
    )
