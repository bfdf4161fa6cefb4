"""GiGPO: each step is compared with the group's episodes, and with the group's steps that began in the same state."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from learner.advantages import centred, graded
from trees.records import Rollout, Step
from trees.wire import record

INVALID_COST = 0.1


@record
class Gigpo:
    gamma: float = 0.95
    omega: float = 1.0
    normalize: bool = False
    similarity: float = 1.0  # the share of their bits in which two anchors must agree


def gigpo_advantages(group: Sequence[Rollout], method: Gigpo) -> list[np.ndarray]:
    """One for each call of each rollout."""
    compared = partial(centred, ddof=1 if method.normalize else None)
    rewards = {i: step_rewards(group[i].steps, outcome) for i, outcome in graded(group).items()}
    advantages = [np.zeros(len(rollout.calls)) for rollout in group]
    for i, advantage in zip(rewards, compared([sum(own) for own in rewards.values()]), strict=True):
        advantages[i] += advantage
    state_of = _states((step.anchor for i in rewards for step in group[i].steps), method.similarity)
    states: dict[str, list[tuple[int, int, float]]] = {}
    for i, own in rewards.items():
        returns = [*accumulate(reversed(own), lambda later, reward: reward + method.gamma * later)][::-1]
        for step, value in zip(group[i].steps, returns, strict=False):
            states.setdefault(state_of[step.anchor], []).append((i, step.call, value))
    for members in states.values():
        for (i, call, _), advantage in zip(members, compared([value for *_, value in members]), strict=True):
            advantages[i][call] += method.omega * advantage
    return advantages


def step_rewards(steps: Sequence[Step], outcome: float) -> list[float]:
    """The judged steps share one unit of reward, and the last step earns the outcome."""
    judged = max(1, sum(step.process is not None for step in steps))
    rewards = [(step.process or 0.0) / judged - INVALID_COST * step.invalid for step in steps] or [0.0]
    rewards[-1] += outcome
    return rewards


def _states(anchors: Iterable[str], similarity: float) -> dict[str, str]:
    """Each anchor joins the first state that it is like, or else starts one."""
    states, known = {anchor: anchor for anchor in anchors}, dict[int, dict[int, str]]()  # by length, and by bits
    for anchor in states if similarity < 1 else ():
        bits, most = int(anchor, 16), int((1 - similarity) * 4 * len(anchor))
        peers = known.setdefault(len(anchor), {})
        first = next((other for other in peers if (other ^ bits).bit_count() <= most), bits)
        states[anchor] = peers.setdefault(first, anchor)
    return states
