"""Weights under which a checklist's reward follows known outcomes, by Bayesian optimisation.

Only items that were both met and missed are tuned. They share out the weight that they had between them.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from campaign.labelling.samples import Sample, varied
from campaign.summaries import item_key
from trees.errors import BadInput
from trees.marks import checklist_reward, turn_rewards

SPREAD = 20.0  # the most that one tuned item outweighs another, so that none is tuned to nothing
EVENNESS = 0.005  # the price of uneven weights, so that they part only for a reason
TRIALS, TRIALS_AN_ITEM, MOST_TRIALS = 30, 10, 300


@dataclass(frozen=True)
class Weights:
    shares: dict[str, float]  # by the items' keys. Empty for the weights as they were
    fits: tuple[float, ...]  # the reward's correlation with each goal


def require_optuna() -> None:
    if not find_spec("optuna"):
        raise BadInput("tuning needs Optuna. Install arborl[tune]")


def front(samples: Sequence[Sample], goals: Sequence[str], seed: int = 0) -> tuple[Weights, list[Weights]]:
    """For one kind: the weights as they were, and the Pareto front, with the best in its worst goal first.

    With one goal that is one set of weights. It is empty if none does better, or there is nothing to go by.
    """
    import optuna

    known = np.array([[sample.goals[goal] for goal in goals] for sample in samples])
    before = Weights({}, _fits(np.array([checklist_reward(sample.marks) for sample in samples]), known))
    turns = Counter(turn for turn, _ in varied(samples))
    if not (items := [item for item in varied(samples) if turns[item[0]] > 1]) or not np.ptp(known, axis=0).any():
        return before, []
    rewards, keys = Rewards(samples, items), [item_key(samples[0].kind, *item) for item in items]

    def objective(trial: Any) -> list[float]:
        shares = np.array([trial.suggest_float(key, 1, SPREAD, log=True) for key in keys])
        return [fit - EVENNESS * np.log(shares).var() for fit in _fits(rewards.under(shares), known)]

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(directions=["maximize"] * len(goals), sampler=optuna.samplers.TPESampler(seed=seed))
    study.enqueue_trial(dict.fromkeys(keys, SPREAD**0.5))
    study.optimize(objective, min(MOST_TRIALS, (TRIALS + TRIALS_AN_ITEM * len(keys)) * len(goals)))
    found = {}
    for trial in study.best_trials:
        shares = np.array([trial.params[key] for key in keys])
        shares = (shares / (rewards.turns @ (shares @ rewards.turns / rewards.turns.sum(0)))).round(4)  # a mean of 1
        fits = _fits(rewards.under(shares), known)
        found[fits] = Weights(dict(zip(keys, shares.tolist(), strict=True)), fits)
    best = [one for one in found.values() if not any(_covers(other, one.fits) for other in found if other != one.fits)]
    best = [one for one in best if not _covers(before.fits, one.fits)]
    return before, sorted(best, key=lambda one: -min(one.fits))


class Rewards:
    """What the samples would have earned with other shares for some items. A sample need not have them all."""

    def __init__(self, samples: Sequence[Sample], items: Sequence[tuple[int, str]]) -> None:
        columns, turns = {item: i for i, item in enumerate(items)}, np.array([turn for turn, _ in items])
        self.turns = (turns[:, None] == np.unique(turns)).astype(float)  # [items, turns]
        weights, self._paid = np.zeros((2, len(samples), len(items)))
        self._rest = np.zeros(len(samples))
        for row, sample in enumerate(samples):
            count = len(turn_rewards(sample.marks))
            for mark in sample.marks:
                if mark.weight and (column := columns.get((mark.turn, mark.item))) is not None:
                    weights[row, column], self._paid[row, column] = mark.weight / count, mark.paid
                else:
                    self._rest[row] += mark.weight * mark.paid / count
        self._present, self._pools = weights > 0, weights @ self.turns

    def under(self, shares: NDArray[np.float64]) -> NDArray[np.float64]:
        earned, possible = (self._paid * shares) @ self.turns, (self._present * shares) @ self.turns
        return self._rest + (self._pools * earned / np.maximum(possible, 1e-12)).sum(1)


def _fits(rewards: NDArray[np.float64], known: NDArray[np.float64]) -> tuple[float, ...]:
    """Correlations, since an advantage is a reward less its mean. Where either never varies, it is 0."""
    return tuple(
        round(float(np.corrcoef(rewards, goal)[0, 1]), 4) if min(np.ptp(rewards), np.ptp(goal)) > 1e-9 else 0.0
        for goal in known.T
    )


def _covers(these: Sequence[float], those: Sequence[float]) -> bool:
    return all(this >= that for this, that in zip(these, those, strict=True))
