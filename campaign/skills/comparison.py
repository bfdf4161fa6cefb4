"""`arborl skills compare`: the held-out tasks without the bank and with it."""

from collections.abc import Callable
from dataclasses import replace
from math import sqrt
from statistics import fmean, stdev

from campaign.ledger import Ledger
from campaign.passes import Z
from campaign.plan import Plan
from campaign.progress import evaluation_line, plural
from campaign.skills.bank import Bank


def compare(plan: Plan, evaluate: Callable[[Plan], None]) -> str:
    """Each evaluation has a folder of its own, so another bank does not repeat the one without."""
    assert plan.skills
    rewards, lines = [], [""]
    sides: dict[str, Bank | None] = {"without": None, f"with-{plan.skills.digest[:8]}": plan.skills}
    for name, bank in sides.items():
        folder, notes = plan.settings.run_dir / "skills" / name, plural(len(bank.notes), "note") if bank else "no notes"
        print(f"evaluating with {notes}, in {folder}", flush=True)
        changes = {"run_dir": folder, "skills": plan.settings.skills if bank else None}
        evaluate(replace(plan, settings=plan.settings.model_copy(update=changes), skills=bank))
        rewards.append(_rewards(Ledger(folder)))
        lines.append(f"with {notes}, {evaluation_line(Ledger(folder).evaluations()[0])}")
    without, with_notes = rewards
    if gains := [with_notes[task] - reward for task, reward in without.items() if task in with_notes]:
        gain, half = fmean(gains), Z * stdev(gains) / sqrt(len(gains)) if gains[1:] else None
        interval = "" if half is None else f" ({gain - half:+.3f} to {gain + half:+.3f})"
        moved = f"{sum(one > 0 for one in gains)} better and {sum(one < 0 for one in gains)} worse"
        lines.append(f"the notes change the reward by {gain:+.3f}{interval}: of {plural(len(gains), 'task')}, {moved}")
    if withheld := plan.skills.withheld:
        lines.append(f"left out, since they came from held-out tasks: {plural(withheld, 'note')}")
    return "\n".join(lines)


def _rewards(ledger: Ledger) -> dict[str, float]:
    rewards: dict[str, list[float]] = {}
    last_attempts = {name.partition("-retry")[0]: name for name in ledger.rollout_ids("eval", 0)}
    for rollout in map(ledger.rollout, last_attempts.values()):
        if rollout.reward is not None:
            rewards.setdefault(rollout.task, []).append(rollout.reward)
    return {task: fmean(own) for task, own in rewards.items()}
