"""When a run has gone wrong, and what holds a sound one back."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from campaign.summaries import Summary, Update
from trees.errors import Failure

STREAK = 3  # updates in a row


def check_batch(step: int, summaries: Sequence[Summary], recent: Sequence[Update], groups: int) -> None:
    """Before a batch trains. One broken task may empty an update of one group. More is a broken campaign."""
    if all(summary.never_began for summary in summaries):
        raise Failure(f"no rollout of update {step} called the model. In {summaries[0].id}, {summaries[0].detail}")
    faults = [summary for summary in summaries if summary.reward is None]
    if len(faults) == len(summaries) and (groups > 1 or (recent and recent[-1].total.reward is None)):
        raise Failure(f"every rollout of update {step} was a fault. In {faults[0].id}, {faults[0].detail}")
    shares = [update.total.outcomes.get("fault", 0) / len(update.rollouts) for update in recent[1 - STREAK :]]
    if len(shares) == STREAK - 1 and min(*shares, len(faults) / len(summaries)) > 0.5:
        raise Failure(f"most rollouts of {STREAK} updates in a row were faults. In {faults[0].id}, {faults[0].detail}")
    broken = [update.total.broke_scorer == len(update.rollouts) for update in recent[1 - STREAK :]]
    if sum(broken) == STREAK - 1 and all(summary.broke_scorer for summary in summaries):
        raise Failure(
            f"every rollout of {STREAK} updates in a row broke its scorer or its world. "
            f"`arborl show` has the error of {summaries[0].id}"
        )


def check_scores(what: str, summaries: Sequence[Summary]) -> None:
    """Before they are recorded for good."""
    if not any(summary.stands for summary in summaries):
        first = next((summary for summary in summaries if summary.never_began), summaries[0])
        cause = "crashed before it called the model" if first.never_began else "was a fault"
        raise Failure(f"every rollout of {what} {cause}. In {first.id}, {first.detail}")


def check_gap(recent: Sequence[Update], limit: float) -> None:
    gaps = [update.learner.sampler_gap for update in recent if update.learner.sampler_gap is not None][-STREAK:]
    if len(gaps) == STREAK and min(gaps) > limit:
        raise Failure(
            f"the sampler has drifted from the learner: their gap is {gaps[-1]:.2f}, and has been over "
            f"learner.max_sampler_gap ({limit:g}) for {STREAK} updates. Lower learning_rate, or check the engine"
        )


ADVICE = {
    "learner": "Give it more GPUs (learner.gpus), or train adapters (learner.lora_rank)",
    "evaluation": "Raise eval_every, or hold out fewer tasks",
    "weights": "Send them by NCCL (engine.transfer), or train adapters (learner.lora_rank)",
    "checkpoint": "Raise learner.checkpoint_minutes, or use faster storage",
    "recovery": "Actors keep dying: see their logs, and the nodes' memory",
    "engine": "Give it more GPUs (engine.gpus), or lower max_new_tokens",
    "harness": "Add nodes or cores for sandboxes, or lower timeout",
    "verifier": "Add nodes or cores for sandboxes, speed up the tests, or raise judge.concurrency",
    "slots": "Rollouts wait for a slot. Add nodes, or raise sandbox.slots",
    "stragglers": "Each update waits for its slowest rollout. Raise max_staleness, or lower timeout",
}


def bottleneck(recent: Sequence[Update], max_staleness: int) -> tuple[str, str]:
    """The stage that the coordinator waited for most. If that was rollouts, the part of them that took longest."""
    waits = Counter[str]()
    for update in recent:
        waits.update(update.waits)
    stage = max(waits, key=waits.__getitem__, default="learner")
    if stage == "rollouts":
        parts = {part: fmean(update.spent[part] for update in recent) for part in recent[-1].spent}
        allowed = (max_staleness + 1) * fmean(update.seconds for update in recent)  # from dispatch to update
        working = max(("engine", "harness", "verifier"), key=parts.__getitem__)
        if sum(parts.values()) < allowed / 3:
            stage = "stragglers"
        else:
            stage = "slots" if working != "engine" and parts["slots"] > parts[working] else working
    return stage, ADVICE[stage]
