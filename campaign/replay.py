"""Prioritised replay: whole groups of the update before train again, so that each keeps its baseline."""

from statistics import pstdev

import numpy as np

from campaign.ledger import Ledger
from campaign.settings import Campaign

VALUABLE = 3  # times as likely to be drawn is the half whose rewards differ most


def replayed(settings: Campaign, ledger: Ledger, step: int) -> list[str]:
    if step == 1:
        return []
    oldest, groups, spreads = step - 1 - settings.max_staleness, [], []
    for group in ledger.groups(ledger.update(step - 1).rollouts):
        spread = pstdev([one.reward for one in group if one.reward is not None] or [0])
        if spread and all(call.versions.min(initial=oldest) >= oldest for one in group for call in one.calls):
            groups.append(group)
            spreads.append(spread)
    if not groups:
        return []
    chances = np.where(np.array(spreads) >= np.median(spreads), VALUABLE, 1)
    wanted = min(len(groups), max(1, round(settings.replay * settings.tasks_per_step)))
    drawn = np.random.default_rng([settings.seed, step]).choice(len(groups), wanted, False, chances / chances.sum())
    return [rollout.id for i in drawn for rollout in groups[i]]
