"""The figures that are kept of rollouts, updates and evaluations."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel, Field

from campaign.passes import PassRate, pass_rates
from learner.batch import BatchCounts
from learner.report import UpdateReport
from trees.records import Outcome, Rollout
from trees.wire import record


@record
class Summary:
    """All that the coordinator needs of a rollout."""

    id: str
    task: str
    harness: str
    outcome: Outcome
    reward: float | None
    calls: int
    steps: int  # the calls of the agent itself, less its retries and side calls
    detail: str
    seconds: dict[str, float]  # in the engine, the harness and the verifier
    queued: float = 0.0  # seconds that it waited for a slot

    @classmethod
    def of(cls, rollout: Rollout) -> "Summary":
        counts = len(rollout.calls), sum(not call.dropped for call in rollout.calls)
        harness = max(0.0, rollout.seconds - rollout.engine_seconds)
        seconds = {"engine": rollout.engine_seconds, "harness": harness, "verifier": rollout.verifier_seconds}
        return cls(
            rollout.id, rollout.task, rollout.harness, rollout.outcome, rollout.reward, *counts, rollout.detail, seconds
        )


def time_spent(summaries: Sequence[Summary]) -> dict[str, float]:
    parts = {part: fmean(summary.seconds[part] for summary in summaries) for part in summaries[0].seconds}
    return {"slots": fmean(summary.queued for summary in summaries)} | parts


class Tally(BaseModel):
    reward: float | None  # the mean over graded rollouts
    outcomes: dict[str, int]
    calls: float  # the mean for each rollout
    steps: float | None  # the mean for each graded rollout
    passes: list[PassRate]

    @classmethod
    def of(cls, summaries: Sequence[Summary]) -> "Tally":
        graded, rewards = [], defaultdict[tuple[str, str], list[float]](list)
        for summary in summaries:
            if summary.reward is not None:
                graded.append(summary)
                rewards[summary.task, summary.harness].append(summary.reward)
        return cls(
            reward=fmean(summary.reward or 0.0 for summary in graded) if graded else None,
            outcomes=Counter[str](summary.outcome for summary in summaries),
            calls=fmean(summary.calls for summary in summaries),
            steps=fmean(summary.steps for summary in graded) if graded else None,
            passes=pass_rates(list(rewards.values())),
        )


class Result(BaseModel):
    """An evaluation, or the part of an update that is about its rollouts."""

    step: int
    time: float = Field(default_factory=time.time)
    total: Tally
    harnesses: dict[str, Tally]

    @classmethod
    def of(cls, step: int, summaries: Sequence[Summary]) -> "Result":
        names = dict.fromkeys(summary.harness for summary in summaries)
        harnesses = {name: Tally.of([s for s in summaries if s.harness == name]) for name in names}
        return cls(step=step, total=Tally.of(summaries), harnesses=harnesses)


class Update(Result):
    rollouts: list[str]  # those that its batch took
    learning_rate: float
    seconds: float  # since the update before
    waits: dict[str, float]  # of those, how long the coordinator waited for each stage
    spent: dict[str, float]  # the mean seconds of one of its rollouts, by where
    counts: BatchCounts
    learner: UpdateReport
