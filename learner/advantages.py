"""GRPO's advantages: each reward against the others of its group."""

from collections.abc import Sequence

import numpy as np

from trees.records import Rollout

EPSILON = 1e-6


def group_advantages(group: Sequence[Rollout]) -> list[float]:
    """One for each rollout, however many calls it made. A fault gets 0, and stays out of the baseline."""
    graded = {i: rollout.reward for i, rollout in enumerate(group) if rollout.reward is not None}
    lowest = min(graded.values(), default=0.0)
    rewards = np.array([lowest if group[i].broke_scorer else reward for i, reward in graded.items()])
    advantages = np.zeros(len(group))
    if len(set(rewards)) > 1:  # else rounding in the mean would be blown up into a signal
        advantages[list(graded)] = (rewards - rewards.mean()) / (rewards.std() + EPSILON)
    return advantages.tolist()
