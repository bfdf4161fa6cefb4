"""The loop that runs a campaign.

Update k's rollouts start once version k - 1 - max_staleness is being served, and update k waits for
all of them. So no token is too old, no slow rollout is ever discarded, and the rollouts of later
updates keep the engine busy while the learner works.
"""

import asyncio
import time
from collections.abc import Awaitable
from typing import TYPE_CHECKING, TypeVar

from campaign.dispatch import Dispatcher
from campaign.hardware import rollout_slots
from campaign.ledger import Ledger
from campaign.plan import Plan
from campaign.progress import Progress
from campaign.summaries import Result, Summary, Update
from trees.errors import Failure

if TYPE_CHECKING:
    from actors.team import Team

T = TypeVar("T")


class Coordinator:
    def __init__(self, plan: Plan, ledger: Ledger, team: "Team", progress: Progress) -> None:
        self.plan, self.settings, self.ledger, self.team, self.progress = plan, plan.settings, ledger, team, progress

    async def train(self) -> None:
        settings, version = self.settings, await self._resume()
        saved_at = updated_at = time.monotonic()
        async with asyncio.TaskGroup() as background:
            evaluation = background.create_task(self._evaluate_if_due(version))
            agreement = background.create_task(self.team.check_agreement(version))
            saving = background.create_task(asyncio.sleep(0))
            rollouts: dict[int, asyncio.Task[list[Summary]]] = {}

            for step in range(version + 1, settings.steps + 1):
                for later in range(step + len(rollouts), min(step + settings.max_staleness, settings.steps) + 1):
                    rollouts[later] = background.create_task(self.dispatcher.finish(self.plan.training(later)))
                    if later < settings.steps:
                        self.team.prefetch(self.plan.training(later + 1))

                summaries = await self._wait(f"the rollouts of update {step}", rollouts.pop(step))
                self._stop_if_all_faults(step, summaries)
                ids = [summary.id for summary in summaries]
                rate = settings.learning_rate * settings.learner.rate_factor(step, settings.steps)
                await self._wait("the engine to show that it agrees with the learner", agreement)
                counts, report = await self._wait("the learner", self.team.learn(step, ids, rate))

                # An evaluation sees one version throughout, so the new one waits for it.
                await self._wait(f"the evaluation after {step - 1} updates", evaluation)
                started, updated_at = updated_at, time.monotonic()
                update = Update(
                    **dict(Result.of(step, summaries)),
                    rollouts=ids,
                    learning_rate=rate,
                    seconds=updated_at - started,
                    counts=counts,
                    learner=report,
                )
                self.ledger.write_update(update)
                self.progress.update(update)
                await self._wait("the engine to take new weights", self.team.publish(step, report.moved))
                agreement = background.create_task(self.team.check_agreement(step))
                evaluation = background.create_task(self._evaluate_if_due(step))

                if time.monotonic() - saved_at >= 60 * settings.learner.checkpoint_minutes:
                    await self._wait("the last checkpoint to be written", saving)
                    await self._wait("the engine to show that it agrees with the learner", agreement)
                    await self._wait(f"a snapshot of update {step}", self.team.snapshot())
                    saving, saved_at = background.create_task(self.team.save(step)), time.monotonic()

            await self._wait("the last checkpoint to be written", asyncio.gather(saving, agreement))
            await self._save(self.ledger.step())
            await self._wait("the last evaluation", evaluation)

    async def evaluate(self) -> None:
        """Score the starting model, and train nothing."""
        await self._start(0)
        await self._wait("the evaluation", self._evaluate_if_due(0))

    async def _start(self, checkpoint: int) -> None:
        contexts = await self._wait("the model to load", self.team.start(checkpoint))
        slots = self.settings.sandbox.slots or rollout_slots(self.plan.harnesses, contexts)
        self.dispatcher = Dispatcher(self.team.roll_out, slots, self.ledger, self.progress)

    async def _resume(self) -> int:
        """Load the last checkpoint, and make the updates since then again from their recorded rollouts."""
        version, checkpoint = self.ledger.step(), max(self.ledger.checkpoints.steps(), default=0)
        self.progress.step = version
        if version:
            self.progress.say(
                f"resuming after update {version}, of which {version - checkpoint} are replayed from the record"
            )
        await self._start(checkpoint)
        for update in map(self.ledger.update, range(checkpoint + 1, version + 1)):
            replay = self.team.learn(update.step, update.rollouts, update.learning_rate)
            await self._wait(f"the replay of update {update.step}", replay)
        if version:
            await self._wait("the engine to take new weights", self.team.publish(version, changed=True))
            await self._save(version)
        return version

    async def _evaluate_if_due(self, version: int) -> None:
        if self.plan.evaluates(version) and version not in self.ledger.evaluations():
            summaries = await self.dispatcher.finish(self.plan.evaluation(version))
            if (result := Result.of(version, summaries)).total.reward is None:
                raise Failure(
                    f"every rollout of the evaluation was a fault. In {summaries[0].id}, {summaries[0].detail}"
                )
            self.ledger.write_evaluation(result)
            self.progress.evaluation(result)

    async def _save(self, step: int) -> None:
        if step and step not in self.ledger.checkpoints.steps():
            await self._wait(f"a snapshot of update {step}", self.team.snapshot())
            await self._wait(f"the checkpoint of update {step}", self.team.save(step))

    def _stop_if_all_faults(self, step: int, summaries: list[Summary]) -> None:
        """One broken task may empty one update. More than that is a broken campaign, or machine."""
        if all(summary.outcome == "crashed" and not summary.calls for summary in summaries):
            raise Failure(f"no rollout of update {step} called the model. In {summaries[0].id}, {summaries[0].detail}")
        if all(summary.reward is None for summary in summaries):
            again = step > 1 and self.ledger.update(step - 1).total.reward is None
            if again or self.settings.tasks_per_step > 1:
                raise Failure(
                    f"every rollout of update {step} was a fault. In {summaries[0].id}, {summaries[0].detail}"
                )

    async def _wait(self, what: str, work: Awaitable[T]) -> T:
        self.progress.waiting_for = what
        return await work
