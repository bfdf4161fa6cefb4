"""Advantages: GRPO's, of each reward against the others of its group, and PPO's, against a critic."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from trees.records import Floats, Rollout, Tokens

EPSILON = 1e-6


def settled_rewards(group: Sequence[Rollout]) -> list[float | None]:
    """An agent that broke the scorer gets the lowest reward among its fellows."""
    lowest = min((rollout.reward for rollout in group if rollout.reward is not None), default=None)
    return [lowest if rollout.broke_scorer else rollout.reward for rollout in group]


def group_advantages(group: Sequence[Rollout]) -> list[float]:
    """One for each rollout, however many calls it made. A fault gets 0, and stays out of the baseline."""
    graded = {i: reward for i, reward in enumerate(settled_rewards(group)) if reward is not None}
    rewards, advantages = np.array(list(graded.values())), np.zeros(len(group))
    if len(set(rewards)) > 1:  # else rounding in the mean would be blown up into a signal
        advantages[list(graded)] = (rewards - rewards.mean()) / (rewards.std() + EPSILON)
    return advantages.tolist()


def centred(values: Sequence[float]) -> np.ndarray:
    """Exactly 0 if they are all the same, so that rounding in the mean is no signal."""
    return np.array(values) - np.mean(values) if len(set(values)) > 1 else np.zeros(len(values))


def gae(values: Floats, rewards: Floats, lengths: Tokens, gamma: float, gae_lambda: float) -> Floats:
    """Over each rollout's sampled tokens in the order of time, with its reward at the last. What it read is no step."""
    if gamma == gae_lambda == 1:
        return np.repeat(rewards, lengths) - values
    advantages = []
    for own, reward in zip(np.split(values, lengths.cumsum()[:-1]), rewards, strict=True):
        errors = (np.append(gamma * own[1:], reward) - own)[::-1].tolist()
        advantages.append(
            np.array(list(accumulate(errors, lambda later, error: error + gamma * gae_lambda * later)))[::-1]
        )
    return np.concatenate(advantages, dtype=np.float32)
