"""The weights of checklists' items, as training changes them."""

from collections import Counter
from itertools import islice

from campaign.labelling.changes import keys_of, shared_out
from campaign.labelling.samples import MOST_ROLLOUTS, OUTCOME, by_kind, of_rollouts
from campaign.labelling.tuner import front
from campaign.ledger import Ledger
from campaign.summaries import Update
from campaign.tasks.task import Task
from grading.checklist import depths
from grading.settings import ChecklistSettings

KINDS = 32  # that are tuned at one time, since the next update waits. Those with the most rollouts come first


class Weighting:
    def __init__(self, settings: ChecklistSettings, ledger: Ledger) -> None:
        self._settings, self._ledger = settings, ledger
        self._paid, self._tried = Counter[str](), Counter[str]()
        self.tuned: dict[str, float] = {}

    def count(self, update: Update) -> None:
        for key, (paid, tried) in update.items.items():
            self._paid[key], self._tried[key] = self._paid[key] + paid, self._tried[key] + tried

    def tune(self, step: int) -> dict[str, float]:
        """New shares of items, if this is an update after which they are due."""
        if not (every := self._settings.tune_every) or step % every:
            return {}
        updates = map(self._ledger.update, range(step - every + 1, step + 1))
        samples = of_rollouts(self._ledger, [name for update in updates for name in update.rollouts][-MOST_ROLLOUTS:])
        kinds = (own for own in by_kind(samples, [OUTCOME]).values() if len({one.goals[OUTCOME] for one in own}) > 1)
        fronts = (front(own, [OUTCOME], seed=step)[1] for own in islice(kinds, KINDS))
        return {key: share for best in fronts if best for key, share in best[0].shares.items()}

    def weights(self, task: Task, step: int) -> list[list[float]]:
        """At first an item weighs by how often it is met. Until that is known, by how few prerequisites it has."""
        fade = min(1.0, (step - 1) / self._settings.easy_first) if self._settings.easy_first else 1.0
        turns = []
        for number, turn in enumerate(task.turns):
            weights, depth, keys = [], depths(turn.items), keys_of(task, number)
            for item, key, weight in zip(turn.items, keys, shared_out(turn.items, keys, self.tuned), strict=True):
                ease = (self._paid[key] + 1) / (self._tried[key] + 2 + depth[item.id])
                weights.append(weight * (fade + (1 - fade) * ease))
            turns.append(
                [weight / sum(weights) for weight in weights] if any(weights) else [i.weight for i in turn.items]
            )
        return turns
