"""The figures that are kept of rollouts, updates and evaluations."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import field
from math import log2
from statistics import fmean

from pydantic import BaseModel, Field

from campaign.passes import PassRate, pass_rates
from learner.batch import BatchCounts
from learner.report import UpdateReport
from trees.lineage import digest
from trees.marks import turns_reached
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
    group: str = ""
    figures: dict[str, float] = field(default_factory=dict)  # beside its reward
    items: dict[str, bool] = field(default_factory=dict)  # of its checklist, and whether each paid
    tools: str = ""  # a digest of the names of its tool calls, in order
    broke_scorer: bool = False

    @property
    def never_began(self) -> bool:
        return self.outcome == "crashed" and not self.calls

    @property
    def stands(self) -> bool:
        """Whether a resume keeps it. Whatever stopped the run may have caused the others."""
        return self.outcome != "fault" and not self.never_began

    @classmethod
    def of(cls, rollout: Rollout) -> "Summary":
        counts = len(rollout.calls), sum(not call.dropped for call in rollout.calls)
        harness = max(0.0, rollout.seconds - rollout.engine_seconds)
        seconds = {"engine": rollout.engine_seconds, "harness": harness, "verifier": rollout.verifier_seconds}
        items = {item_key(rollout.kind or rollout.task, mark.turn, mark.item): mark.paid for mark in rollout.marks}
        tools = digest(*(one.name for call in rollout.calls if not call.dropped for one in call.reply.tool_calls))
        known = rollout.id, rollout.task, rollout.harness, rollout.outcome, rollout.reward, *counts, rollout.detail
        return cls(*known, seconds, 0.0, rollout.group, _figures(rollout), items, tools, rollout.broke_scorer)


def item_key(kind: str, turn: int, item: str) -> str:
    return f"{kind} / {turn + 1} / {item}"


def _figures(rollout: Rollout) -> dict[str, float]:
    figures = {} if rollout.completion is None else {"completion": rollout.completion}
    if marks := rollout.marks:
        paid = sum(mark.paid for mark in marks)
        figures |= {"coverage": paid / len(marks), "density": paid / max(1, len(turns_reached(marks)))}
    if verdicts := [step.process for step in rollout.steps if step.process is not None]:
        figures |= {
            "process": fmean(verdicts),
            "process_agreement": float((fmean(verdicts) >= 0.5) == (rollout.own_score >= 0.5)),
        }
    return figures


def _mean_figures(summaries: Sequence[Summary]) -> dict[str, float]:
    """Diversity is the entropy, in bits, of the sequences of tools within a group."""
    values, groups = defaultdict[str, list[float]](list), defaultdict[str, Counter[str]](Counter)
    for summary in summaries:
        for name, value in summary.figures.items():
            values[name].append(value)
        if summary.items:
            groups[summary.group][summary.tools] += 1
    for counts in groups.values():
        values["diversity"].append(sum(n / counts.total() * log2(counts.total() / n) for n in counts.values()))
    return {name: fmean(own) for name, own in values.items()}


def time_spent(summaries: Sequence[Summary]) -> dict[str, float]:
    parts = {part: fmean(summary.seconds[part] for summary in summaries) for part in summaries[0].seconds}
    return {"slots": fmean(summary.queued for summary in summaries)} | parts


class Tally(BaseModel):
    reward: float | None  # the mean over graded rollouts
    outcomes: dict[str, int]
    calls: float  # the mean for each rollout
    steps: float | None  # the mean for each graded rollout
    passes: list[PassRate]
    figures: dict[str, float] = {}
    broke_scorer: int = 0  # rollouts that got the lowest reward for that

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
            figures=_mean_figures(graded),
            broke_scorer=sum(summary.broke_scorer for summary in summaries),
        )


class Result(BaseModel):
    """An evaluation, or the part of an update that is about its rollouts."""

    step: int
    time: float = Field(default_factory=time.time)
    total: Tally
    harnesses: dict[str, Tally]
    items: dict[str, tuple[int, int]] = {}  # how often each paid, and in how many rollouts

    @classmethod
    def of(cls, step: int, summaries: Sequence[Summary]) -> "Result":
        names = dict.fromkeys(summary.harness for summary in summaries)
        harnesses = {name: Tally.of([s for s in summaries if s.harness == name]) for name in names}
        counts = Counter(pair for summary in summaries for pair in summary.items.items())
        items = {key: (counts[key, True], counts[key, True] + counts[key, False]) for key, _ in counts}
        return cls(step=step, total=Tally.of(summaries), harnesses=harnesses, items=items)


class Update(Result):
    rollouts: list[str]  # those that its batch took
    replayed: list[str] = []  # and those of the update before that it took again
    learning_rate: float
    seconds: float  # since the update before
    waits: dict[str, float]  # of those, how long the coordinator waited for each stage
    spent: dict[str, float]  # the mean seconds of one of its rollouts, by where
    counts: BatchCounts
    learner: UpdateReport
