"""The weights of checklists' items, as training changes them."""

from collections import Counter

from campaign.ledger import Ledger
from campaign.summaries import Update, item_key
from campaign.tasks.task import Task
from grading.checklist import depths
from grading.settings import ChecklistSettings


class Weighting:
    def __init__(self, settings: ChecklistSettings, ledger: Ledger) -> None:
        self._settings, self._ledger = settings, ledger
        self._paid, self._tried = Counter[str](), Counter[str]()
        self.tuned: dict[str, float] = {}

    def count(self, update: Update) -> None:
        for key, (paid, tried) in update.items.items():
            self._paid[key], self._tried[key] = self._paid[key] + paid, self._tried[key] + tried

    def tune(self, step: int) -> dict[str, float]:
        """New weights, if this is an update after which they are due."""
        return {}

    def weights(self, task: Task, step: int) -> list[list[float]]:
        """At first an item weighs by how often it is met. Until that is known, by how few prerequisites it has."""
        fade = min(1.0, (step - 1) / self._settings.easy_first) if self._settings.easy_first else 1.0
        turns = []
        for number, turn in enumerate(task.turns):
            weights, depth = [], depths(turn.items)
            for item in turn.items:
                key = item_key(task.kind or task.id, number, item.id)
                ease = (self._paid[key] + 1) / (self._tried[key] + 2 + depth[item.id])
                weights.append(self.tuned.get(key, item.weight) * (fade + (1 - fade) * ease))
            turns.append(
                [weight / sum(weights) for weight in weights] if any(weights) else [i.weight for i in turn.items]
            )
        return turns
