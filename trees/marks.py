"""What a checklist's marks come to."""

from collections.abc import Sequence
from statistics import fmean

from trees.records import Mark


def turn_rewards(marks: Sequence[Mark]) -> dict[int, float]:
    """For each turn that has items, reached or not."""
    rewards: dict[int, float] = {}
    for mark in marks:
        rewards[mark.turn] = rewards.get(mark.turn, 0.0) + mark.weight * mark.paid
    return {turn: round(reward, 12) for turn, reward in rewards.items()}  # so that a whole turn is exactly 1


def turns_reached(marks: Sequence[Mark]) -> set[int]:
    return {mark.turn for mark in marks if mark.opens is not None}


def checklist_reward(marks: Sequence[Mark]) -> float:
    """The mean over all of the task's turns, so that stopping early never pays."""
    return fmean(turn_rewards(marks).values())
