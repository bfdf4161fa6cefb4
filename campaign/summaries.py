"""The figures that are kept of rollouts, updates and evaluations."""

import time
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel, Field

from learner.batch import BatchCounts
from learner.report import UpdateReport
from trees.records import Outcome, Rollout
from trees.wire import record


@record
class Summary:
    """All that the coordinator needs of a rollout."""

    id: str
    harness: str
    outcome: Outcome
    reward: float | None
    calls: int
    detail: str

    @classmethod
    def of(cls, rollout: Rollout) -> "Summary":
        return cls(rollout.id, rollout.harness, rollout.outcome, rollout.reward, len(rollout.calls), rollout.detail)


class Tally(BaseModel):
    reward: float | None  # the mean over graded rollouts
    outcomes: dict[str, int]
    calls: float  # the mean for each rollout

    @classmethod
    def of(cls, summaries: Sequence[Summary]) -> "Tally":
        rewards = [summary.reward for summary in summaries if summary.reward is not None]
        outcomes = Counter[str](summary.outcome for summary in summaries)
        return cls(
            reward=fmean(rewards) if rewards else None, outcomes=outcomes, calls=fmean(s.calls for s in summaries)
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
    counts: BatchCounts
    learner: UpdateReport
