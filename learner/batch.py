"""From the groups of one update to the packs that it trains on, with every sampled token counted."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from learner.advantages import group_advantages
from trees.filters import TOO_MANY_RETRIES, drop_all, retried_too_often
from trees.packing import Pack, pack_paths, paths_of
from trees.records import Rollout
from trees.wire import record


@record
class BatchCounts:
    groups: int
    flat_groups: int  # those whose rewards are all equal
    trained_tokens: int
    flat_tokens: int  # in the batch with an advantage of 0, so never computed
    dropped_tokens: dict[str, int]
    dropped_rollouts: dict[str, str]  # id -> reason
    path_tokens: int  # what one sequence for each path would compute
    packed_tokens: int  # what is computed
    staleness: int  # the age in updates of the oldest token


def build_batch(
    rollouts: Iterable[Rollout], step: int, pack_tokens: int, keep_flat: bool
) -> tuple[tuple[Pack, ...], BatchCounts]:
    """`keep_flat` is for a loss with a KL term, which has a gradient where the advantage is 0."""
    groups: dict[str, list[Rollout]] = defaultdict(list)
    for rollout in rollouts:
        groups[rollout.group].append(rollout)

    taken, flat_groups, staleness = [], 0, 0
    dropped_tokens, dropped_rollouts = Counter[str](), {}
    for group in groups.values():
        advantages = group_advantages(group)
        flat_groups += not any(advantages)
        for rollout, advantage in zip(group, advantages, strict=True):
            calls = rollout.calls
            if rollout.reward is not None and retried_too_often(calls, advantage):
                calls, dropped_rollouts[rollout.id] = drop_all(calls, TOO_MANY_RETRIES), TOO_MANY_RETRIES
            tokens = 0
            for call in calls:
                if call.dropped:
                    dropped_tokens[call.dropped] += len(call.output_ids)
                elif len(call.output_ids):
                    tokens += len(call.output_ids)
                    staleness = max(staleness, step - 1 - int(call.versions.min()))
            if tokens:
                taken.append((calls, advantage, tokens))

    computed = [(calls, advantage, tokens) for calls, advantage, tokens in taken if advantage or keep_flat]
    paths = [path for calls, advantage, _ in computed for path in paths_of(calls, advantage, 1 / len(taken))]
    packs = tuple(pack_paths(paths, pack_tokens))
    trained_tokens = sum(tokens for _, _, tokens in computed)
    counts = BatchCounts(
        groups=len(groups),
        flat_groups=flat_groups,
        trained_tokens=trained_tokens,
        flat_tokens=sum(tokens for _, _, tokens in taken) - trained_tokens,
        dropped_tokens=dict(dropped_tokens),
        dropped_rollouts=dropped_rollouts,
        path_tokens=sum(len(path.inputs) for path in paths),
        packed_tokens=sum(len(pack.forest.tokens) for pack in packs),
        staleness=staleness,
    )
    return packs, counts
