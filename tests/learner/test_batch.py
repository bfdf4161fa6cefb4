import pytest
import torch

from learner.advantages import group_advantages
from learner.batch import Recipe, build_batch
from learner.loss import importance_weights
from tests.records import add_call, only_pack, rollout
from trees.filters import filter_calls


@pytest.mark.parametrize(
    ("rewards", "advantages"),
    [
        ([1, 0, 0.5, 0.5], [1.41421, -1.41421, 0, 0]),
        ([1, 0, None, None], [1, -1, 0, 0]),
        ([1, 1, None], [0, 0, 0]),
        ([0.35] * 8, [0] * 8),
        ([0.7], [0]),
        ([None, None], [0, 0]),
    ],
)
def test_advantages(rewards, advantages):
    found = group_advantages([rollout(reward) for reward in rewards])
    assert found == pytest.approx(advantages, abs=1e-5 if any(advantages) else 0)


def test_breaking_the_scorer_never_beats_a_negative_score():
    honest, _, breaker = group_advantages([rollout(-5), rollout(-1), rollout(0, broke_scorer=True)])
    assert breaker == honest < 0


def test_importance_weights_are_truncated():
    weights = importance_weights(torch.tensor([0, 0.1, -0.5, 1]), torch.zeros(4), cap=2)
    assert weights.tolist() == pytest.approx([1, 1.105171, 0.606531, 2])


def advantages_by_target(rollouts):
    pack = only_pack(rollouts)
    return dict(zip(pack.targets.tolist(), pack.advantages.tolist(), strict=True))


def test_groups_follow_the_dispatch_and_not_the_prompt():
    scores = [("x", 1, [1]), ("x", 0.6, [2]), ("y", 0.2, [1]), ("y", 0, [1])]
    rollouts = [rollout(r, add_call([], prompt, [10 + i]), group) for i, (group, r, prompt) in enumerate(scores)]
    assert advantages_by_target(rollouts) == pytest.approx({10: 1, 11: -1, 12: 1, 13: -1}, abs=1e-4)


def test_the_baseline_is_over_rollouts_and_not_leaves():
    leafy = []
    for i in range(5):
        add_call(leafy, [1, i], [10 + i])
    found = advantages_by_target([rollout(1, leafy), rollout(0, add_call([], [1], [20]))])
    assert found == pytest.approx(dict.fromkeys(range(10, 15), 1) | {20: -1}, abs=1e-4)


def test_siblings_that_open_alike_share_tokens_and_keep_their_own_terms():
    siblings = [rollout(reward, add_call([], [1, 2], [3, last])) for reward, last in ((1, 4), (0, 5))]
    pack = only_pack(siblings)
    assert pack.forest.tokens.tolist() == [1, 2, 3]
    assert sorted(pack.advantages[pack.targets == 3]) == pytest.approx([-1, 1], abs=1e-4)


def test_every_sampled_token_is_trained_flat_or_dropped_by_name():
    retries = []
    for i in range(12):
        add_call(retries, [1], [i, i])
    rollouts = [
        rollout(1, filter_calls(retries, "main"), "a", "retrier"),
        rollout(0, add_call([], [1], [2, 3, 4], version=3), "a"),
        rollout(None, add_call([], [1], [2], dropped="fault"), "a"),
        rollout(0, add_call([], [1], [2] * 5, version=4), "flat"),
    ]
    _, counts = build_batch(rollouts, 5, Recipe())
    assert (counts.trained_tokens, counts.flat_tokens, counts.flat_groups, counts.staleness) == (3, 5, 1, 1)
    assert counts.dropped_tokens == {"dead_retry": 22, "too_many_retries": 2, "fault": 1}
    assert counts.dropped_rollouts == {"retrier": "too_many_retries"}


def test_flat_groups_cost_nothing_unless_there_is_a_kl_term():
    rollouts = [rollout(0, add_call([], [1], [i])) for i in range(4)]
    assert build_batch(rollouts, 1, Recipe())[0][0].packs == ()
    assert len(only_pack(rollouts, keep_flat=True).targets) == 4
