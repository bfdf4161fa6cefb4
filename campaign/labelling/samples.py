"""How checklists' items fared, beside what is known of the outcome: from a run, or from recorded dialogues."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from campaign.ledger import Ledger
from trees.records import Mark

OUTCOME, BREVITY = "outcome", "brevity"
MOST_ROLLOUTS = 20_000  # of a run, the latest
LEAST_SAMPLES = 16  # of one kind. Fewer say too little


@dataclass(frozen=True)
class Sample:
    kind: str
    marks: tuple[Mark, ...]
    goals: dict[str, float]  # more is better


def of_rollouts(ledger: Ledger, rollout_ids: Iterable[str]) -> list[Sample]:
    samples = []
    for one in filter(None, map(ledger.find_rollout, rollout_ids)):
        if one.marks and one.reward is not None:
            goals = {BREVITY: -float(sum(not call.dropped for call in one.calls))}
            goals |= {} if one.completion is None else {OUTCOME: one.completion}
            samples.append(Sample(one.kind or one.task, one.marks, goals))
    return samples


def of_run(ledger: Ledger) -> list[Sample]:
    """Held-out rollouts are left alone."""
    ledger.run()
    return of_rollouts(ledger, [name for name in ledger.rollout_ids() if not name.startswith("eval")][-MOST_ROLLOUTS:])


def by_kind(samples: Sequence[Sample], goals: Sequence[str] = ()) -> dict[str, list[Sample]]:
    """The kinds that have enough samples with these goals, those with the most first."""
    kinds: dict[str, list[Sample]] = {}
    for sample in samples:
        if all(math.isfinite(sample.goals.get(goal, math.nan)) for goal in goals):
            kinds.setdefault(sample.kind, []).append(sample)
    ordered = sorted(kinds.items(), key=lambda pair: -len(pair[1]))
    return {kind: own for kind, own in ordered if len(own) >= LEAST_SAMPLES}


def varied(samples: Sequence[Sample]) -> list[tuple[int, str]]:
    """The turn and id of each item that was both met and missed. Of the others, nothing can be learnt."""
    seen = dict.fromkeys((mark.turn, mark.item, mark.paid) for one in samples for mark in one.marks if mark.weight)
    return sorted((turn, item) for turn, item, paid in seen if paid and (turn, item, False) in seen)
