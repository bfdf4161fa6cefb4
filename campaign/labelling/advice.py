"""What `arborl checklist tune` and `merge` make of samples: changes to checklists, and a text that explains them."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from campaign.inputs import suggestion
from campaign.labelling.changes import Changes
from campaign.labelling.samples import LEAST_SAMPLES, OUTCOME, Sample, by_kind, varied
from campaign.labelling.tuner import Weights, front
from campaign.summaries import item_key
from trees.errors import BadInput


def tuned(samples: Sequence[Sample], goals: Sequence[str], pick: int) -> tuple[Changes, str]:
    """`pick` is a place on each kind's front, from 1."""
    known = {goal for sample in samples for goal in sample.goals}
    if samples and (unknown := next((goal for goal in goals if goal not in known), None)):
        hint = ". That is a dialogue's reward, or a task's own score" if unknown == OUTCOME else ""
        raise BadInput(f"no sample has the goal {unknown}{hint or suggestion(unknown, known)}")
    shares, lines = dict[str, float](), list[str]()

    def described(weights: Weights) -> str:
        fits = ", ".join(f"{goal} {fit:.3f}" for goal, fit in zip(goals, weights.fits, strict=True))
        each = ", ".join(f"{key.removeprefix(f'{kind} / ')} {share:.2f}" for key, share in weights.shares.items())
        return fits + f" with {each}" * bool(each)

    for kind, own in _kinds(samples, goals).items():
        before, best = front(own, goals)
        lines += [f"{kind}, {len(own)} samples. The reward's correlation with each goal:"]
        lines += [f"    now: {described(before)}" + ". No other weights do better" * (not best)]
        for number, weights in enumerate(best, 1):
            chosen = number == min(pick, len(best))
            lines += [f"  {'*' if chosen else ' '} {number}: {described(weights)}"]
            shares |= weights.shares if chosen else {}
    return Changes(shares=shares), "\n".join(lines)


def merged(samples: Sequence[Sample], least: float) -> tuple[Changes, str]:
    """Items of one turn are merged if every two of them have a correlation of at least `least`."""
    into, lines = dict[str, str](), list[str]()
    for kind, own in _kinds(samples).items():
        paid = [{(mark.turn, mark.item): mark.paid for mark in sample.marks} for sample in own]
        for turn, items in groupby(varied(own), lambda item: item[0]):
            sets: list[list[tuple[int, str]]] = []
            for item in items:
                if home := next((one for one in sets if all(_moves(paid, item, it) >= least for it in one)), None):
                    home.append(item)
                else:
                    sets.append([item])
            for (_, first), *rest in (one for one in sets if len(one) > 1):
                into |= {item_key(kind, *item): first for item in rest}
                lines += [f"{item_key(kind, turn, first)} moves with {', '.join(name for _, name in rest)}"]
    note = "Questions are merged. An item with call, command or verify costs no judge, and stays as it is"
    return Changes(merged=into), "\n".join([*lines, note] if lines else ["No items move together"])


def _moves(paid: Sequence[dict[tuple[int, str], bool]], *pair: tuple[int, str]) -> float:
    both = np.array([[one[item] for item in pair] for one in paid if all(item in one for item in pair)], float)
    if len(both) < LEAST_SAMPLES or not np.ptp(both, axis=0).all():
        return 0.0
    return round(float(np.corrcoef(both.T)[0, 1]), 9)


def _kinds(samples: Sequence[Sample], goals: Sequence[str] = ()) -> dict[str, list[Sample]]:
    if not (kinds := by_kind(samples, goals)):
        raise BadInput(
            f"it takes {LEAST_SAMPLES} samples of one kind, and no kind has so many among the {len(samples)} that have "
            "a checklist. Give the same `kind` to tasks that share one"
        )
    return kinds
