"""The loop that runs a campaign.

Update k's rollouts start once version k - 1 - max_staleness is being served, and update k waits for
all of them. So no token is too old, no slow rollout is ever discarded, and the rollouts of later
updates keep the engine busy while the learner works.

The ledger is the only truth. If a learner or an engine dies, the loop starts over from it, just as a
resumed run does, while the rollouts go on.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any

from campaign import health
from campaign.curriculum import Curriculum
from campaign.dispatch import Dispatcher
from campaign.ledger import Ledger
from campaign.plan import Plan
from campaign.progress import Progress
from campaign.replay import replayed
from campaign.rigging import Rigging
from campaign.summaries import Result, Summary, Update, time_spent
from trees.errors import Failure, Lost
from trees.racing import until_first_ends

if TYPE_CHECKING:
    from actors.team import Team


MOST_LOSSES = 20  # with no update made in between


class Coordinator:
    def __init__(
        self, plan: Plan, ledger: Ledger, team: "Team", progress: Progress, rigging: Rigging | None = None
    ) -> None:
        self.plan, self.settings, self.ledger, self.team, self.progress = plan, plan.settings, ledger, team, progress
        self.stopping = asyncio.Event()  # set it to save and stop
        self._dispatcher = Dispatcher(team.roll_out, ledger, progress)
        self._curriculum = Curriculum(plan, ledger, rigging)
        self._rollouts: dict[int, asyncio.Task[list[Summary]]] = {}
        self._evaluations: dict[int, asyncio.Task[None]] = {}
        self._recent: list[Update] = []  # made since this start
        self._waits, self._updated_at, self._losses = defaultdict[str, float](float), 0.0, 0

    async def train(self) -> None:
        await self._recovering(self._train)

    async def evaluate(self) -> None:
        """Score the starting model, and train nothing."""

        async def evaluate() -> None:
            await self._wait("recovery", "the model to load", self.team.start(0, 0))
            await self._wait_for_work("evaluation", "the evaluation", self._evaluation(0))

        await self._recovering(evaluate)

    async def rig(self) -> None:
        """Search for variants of the tasks, and train nothing."""

        async def rig() -> None:
            await self._wait("recovery", "the model to load", self.team.start(0, 0))
            if 0 not in self._evaluations:
                search = self._curriculum.search(self._dispatcher.finish, self.progress.say)
                self._evaluations[0] = self._background.create_task(search)
            await self._wait_for_work("rollouts", "the rigger's rollouts", self._evaluations[0])

        await self._recovering(rig)

    async def _train(self) -> None:
        settings, version = self.settings, await self._resume()
        saved_at = time.monotonic()
        if not self._updated_at:  # starting is no part of an update, and no recovery
            self._updated_at, self._waits = saved_at, defaultdict(float)
        async with asyncio.TaskGroup() as beside:
            saving = beside.create_task(asyncio.sleep(0))
            for step in range(version + 1, settings.steps + 1):
                agreement = beside.create_task(self.team.check_agreement(step - 1))
                evaluation = self._evaluation(step - 1)
                self._dispatch(step)

                summaries = await self._wait_for_work(
                    "rollouts", f"the rollouts of update {step}", self._rollouts[step]
                )
                await self._wait("weights", "the engine to show that it agrees with the learner", agreement)
                if summaries is None:
                    break
                health.check_batch(step, summaries, self._recent, settings.tasks_per_step)
                ids = [summary.id for summary in summaries]
                again = await asyncio.to_thread(replayed, settings, self.ledger, step) if settings.replay else []
                rate = settings.learning_rate * settings.learner.rate_factor(step, settings.steps)
                counts, report = await self._wait("learner", "the learner", self.team.learn(step, ids + again, rate))

                # An evaluation sees one version throughout, so the new one waits for it.
                await self._wait_for_work("evaluation", f"the evaluation after {step - 1} updates", evaluation)
                if not evaluation.done():
                    return  # stopped, and the learner is ahead of the ledger: a resume replays the updates
                self._record(
                    summaries, step, rollouts=ids, replayed=again, learning_rate=rate, counts=counts, learner=report
                )
                await self._wait("weights", "the engine to take new weights", self.team.publish(step, report.moved))

                if time.monotonic() - saved_at >= 60 * settings.learner.checkpoint_minutes or self.plan.evaluates(step):
                    await self._wait("checkpoint", "the last checkpoint to be written", saving)
                    await self._wait("checkpoint", f"a snapshot of update {step}", self.team.snapshot())
                    saving, saved_at = beside.create_task(self._write_checkpoint(step)), time.monotonic()
                health.check_gap(self._recent, settings.learner.max_sampler_gap)

            version = self.progress.step
            evaluation = self._evaluation(version)
            await self._wait("checkpoint", "the last checkpoint to be written", saving)
            await self._save(version)
            await self._wait("weights", "the engine to show that it agrees", self.team.check_agreement(version))
            await self._wait_for_work("evaluation", "the last evaluation", evaluation)

    async def _recovering(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async with asyncio.TaskGroup() as self._background:
            while True:
                try:
                    await until_first_ends(work(), self.team.watch())
                    break
                except Lost as error:
                    self._losses += 1
                    if self._losses > MOST_LOSSES:
                        raise Failure(
                            f"{error}. That makes {self._losses} times with no update. Is memory short?"
                        ) from error
                    self.progress.say(f"{error}. Recovering")
            for task in (*self._rollouts.values(), *self._evaluations.values()):
                task.cancel()

    async def _resume(self) -> int:
        """Load the last checkpoint, replay the updates since then from their rollouts, and serve the result."""
        version, checkpoint = self.ledger.step(), max(self.ledger.checkpoints.steps(), default=0)
        self.progress.step = version
        at = await self._wait("recovery", "the model to load", self.team.start(checkpoint, version))
        if version:
            self.progress.say(f"resuming after update {version}, of which {version - at} are replayed from the record")
        for update in map(self.ledger.update, range(at + 1, version + 1)):
            replay = self.team.learn(update.step, update.rollouts + update.replayed, update.learning_rate)
            await self._wait("recovery", f"the replay of update {update.step}", replay)
        await self._wait("recovery", "the engine to take new weights", self.team.publish(version, changed=True))
        if at < version:
            await self._save(version)
        return version

    def _dispatch(self, step: int) -> None:
        async def finish(later: int) -> list[Summary]:
            return await self._dispatcher.finish(await self._curriculum.training(later, made=step - 1))

        ahead = self.settings.max_staleness - bool(self.settings.replay)  # a replayed rollout is one update older
        for later in range(step, min(step + ahead, self.settings.steps) + 1):
            if later not in self._rollouts:
                self._rollouts[later] = self._background.create_task(finish(later))
                if later < self.settings.steps:
                    self.team.prefetch(self.plan.training(later + 1))

    def _evaluation(self, version: int) -> asyncio.Task[None]:
        """It starts when it is first asked for, and does nothing unless one is due."""

        async def evaluate() -> None:
            if self.plan.evaluates(version) and version not in self.ledger.evaluations():
                summaries = await self._dispatcher.finish(self.plan.evaluation(version))
                health.check_scores("the evaluation", summaries)
                self.ledger.write_evaluation(result := Result.of(version, summaries))
                self.progress.evaluation(result)

        if version not in self._evaluations:
            self._evaluations = {version: self._background.create_task(evaluate())}
        return self._evaluations[version]

    def _record(self, summaries: list[Summary], step: int, **fields: Any) -> None:
        started, self._updated_at = self._updated_at, time.monotonic()
        times = {"seconds": self._updated_at - started, "waits": self._waits, "spent": time_spent(summaries)}
        update = Update(**dict(Result.of(step, summaries)), **fields, **times)
        self.ledger.write_update(update)
        self.progress.update(update)
        self._recent, self._waits, self._losses = [*self._recent[-9:], update], defaultdict(float), 0
        del self._rollouts[step]

    async def _save(self, step: int) -> None:
        if step and step not in self.ledger.checkpoints.steps():
            await self._wait("checkpoint", f"a snapshot of update {step}", self.team.snapshot())
            await self._wait("checkpoint", f"the checkpoint of update {step}", self._write_checkpoint(step))

    async def _write_checkpoint(self, step: int) -> None:
        checkpoints = self.ledger.checkpoints
        await self.team.save(folder := checkpoints.begin(step))
        self.ledger.lock.check()
        checkpoints.commit(folder, step)
        settings = self.settings
        look_back = settings.checklist.tune_every or int(bool(settings.replay or settings.rig))
        await asyncio.to_thread(self.ledger.prune, settings.learner.keep_checkpoints, settings.keep_rollouts, look_back)

    async def _wait[T](self, stage: str, what: str, work: Awaitable[T]) -> T:
        self.progress.waiting_for, started = what, time.monotonic()
        try:
            return await work
        finally:
            self._waits[stage] += time.monotonic() - started

    async def _wait_for_work[T](self, stage: str, what: str, task: asyncio.Task[T]) -> T | None:
        """None if we are to stop instead. The task goes on whatever happens to this wait."""
        await self._wait(stage, what, until_first_ends(asyncio.wait([task]), self.stopping.wait()))
        return task.result() if task.done() and not self.stopping.is_set() else None
