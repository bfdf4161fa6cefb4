"""The report's bounded tables: how each item of a checklist fared, and what the rigger did with each task."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

from campaign.lineups import Lineup
from campaign.summaries import Result
from worlds.rigger import Trial

ITEMS = 200
TASKS, TRIALS = 100, 40  # the latest of each task
RIG_CHARACTERS = 2_000_000  # of variants and diagnoses


def item_table(results: Sequence[Result]) -> dict[str, Any]:
    """Early and late are the first and the last third of the times that an item came up. The most tried come first."""
    history = defaultdict[str, list[tuple[int, int]]](list)
    for result in results:
        for key, counts in result.items.items():
            history[key].append(counts)
    rows: list[dict[str, Any]] = []
    for key, own in history.items():
        third = max(1, len(own) // 3)
        rates = {"early": _rate(own[:third]), "late": _rate(own[-third:]) if own[1:] else None}
        rows.append({"item": key, "rollouts": sum(tried for _, tried in own)} | rates)
    rows.sort(key=lambda row: (-row["rollouts"], row["early"] if row["late"] is None else row["late"]))
    return {"rows": rows[:ITEMS], "more": max(0, len(rows) - ITEMS)}


def rig_table(lineups: Iterable[Lineup], text: Callable[[str], int]) -> dict[str, Any]:
    """`text` keeps a text and gives its number. The tasks for which most variants were tried come first."""
    trials, settled = defaultdict[str, list[Trial]](list), dict[str, str]()
    rates, verdicts = defaultdict[int, dict[str, list[float]]](lambda: defaultdict(list)), Counter[str]()
    for lineup in lineups:
        settled |= {task: rig.variant for task, rig in lineup.rigs.items()}
        for trial in lineup.trials:
            trials[trial.task].append(trial)
            verdicts[trial.verdict if trial.rewards else "thrown out"] += 1
            if trial.rewards:
                rates[trial.step]["success/variants" if trial.variant else "success/as they came"].append(trial.rate)
                rates[trial.step]["teaching"].append(trial.teaches)
    tasks, seen = [], set[str]()
    for task in sorted(trials, key=lambda task: -len({trial.variant for trial in trials[task]}))[:TASKS]:
        if sum(map(len, seen)) < RIG_CHARACTERS:
            own = trials[task][-TRIALS:]
            seen.update(words[:4000] for trial in own for words in (trial.variant, trial.diagnosis, trial.verdict))
            tasks.append(_task(task, own, len(trials[task]) - len(own), settled.get(task, ""), text))
    return {
        "steps": [{"step": step} | {name: fmean(own) for name, own in rates[step].items()} for step in sorted(rates)],
        "verdicts": verdicts,
        "changed": sum(map(bool, settled.values())),
        "seen": len(trials),
        "tasks": tasks,
    }


def _task(task: str, trials: Sequence[Trial], earlier: int, settled: str, text: Callable[[str], int]) -> dict[str, Any]:
    """Its variants are numbered as they were tried, and 0 is the task as it came."""
    numbers = {variant: n for n, variant in enumerate(dict.fromkeys(["", *(one.variant for one in trials), settled]))}
    rows = [
        {"step": one.step, "variant": numbers[one.variant], "rollouts": len(one.rewards), "rate": one.rate}
        | {"verdict": text(one.verdict), "diagnosis": text(one.diagnosis)}
        for one in trials
    ]
    return {
        "task": task,
        "variants": [*map(text, numbers)],
        "kept": numbers[settled],
        "trials": rows,
        "earlier": earlier,
    }


def _rate(counts: Sequence[tuple[int, int]]) -> float:
    return sum(paid for paid, _ in counts) / sum(tried for _, tried in counts)
