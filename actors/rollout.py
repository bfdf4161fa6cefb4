"""The actors that a rollout passes through: sandbox, reward and assembler."""

import asyncio
import os

from actors.base import Actor
from actors.messages import Assignment, Batch, BatchCounts, Episode, Handle, Recipe, Score, Summary, message
from actors.proxy import RemoteRecorder
from campaign.ledger import Ledger
from campaign.rollouts import assemble, run_episode, score_episode
from campaign.setup import Setup
from learner.batch import build_batch
from sandboxes.job import Image


class SandboxActor(Actor):
    def __init__(self, setup: Setup, proxy: Handle) -> None:
        super().__init__(setup)
        self._sandbox, self._proxy = setup.sandbox(), RemoteRecorder(proxy)

    @message
    async def run(self, assignment: Assignment) -> tuple[Episode, bytes]:
        episode, workspace = await run_episode(assignment, self._sandbox, self._proxy, self.setup.sampling)
        self.log.info("ran", rollout=assignment.id, outcome=episode.outcome, seconds=round(episode.seconds, 2))
        return episode, workspace

    @message
    async def prefetch(self, images: tuple[Image, ...]) -> None:
        """An image that cannot be had is a fault of the rollouts that need it, when their time comes."""
        await asyncio.gather(*(self._sandbox.docker.images.ensure(image) for image in images), return_exceptions=True)


class RewardActor(Actor):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._sandbox, self._judge = setup.sandbox(), setup.judge()
        self._sandbox.limit(4 * (os.cpu_count() or 1))  # a crowded verifier would run out of time

    @message
    async def score(self, assignment: Assignment, episode: Episode, workspace: bytes) -> Score:
        score = await score_episode(assignment.task, episode, workspace, self._sandbox, self._judge)
        self.log.info("scored", rollout=assignment.id, reward=score.reward, broke_scorer=score.broke_scorer)
        return score


class TreeAssembler(Actor):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._ledger = Ledger(self.settings.run_dir)

    @message
    async def assemble(self, assignment: Assignment, episode: Episode, score: Score) -> Summary:
        rollout = assemble(assignment, episode, score)
        await asyncio.to_thread(self._ledger.write_rollout, rollout)
        return Summary.of(rollout)

    @message
    async def batch(self, step: int, rollout_ids: tuple[str, ...], recipe: Recipe) -> tuple[BatchCounts | Batch, ...]:
        """The counts, and then each rank's batch."""
        batches, counts = await asyncio.to_thread(build_batch, map(self._ledger.rollout, rollout_ids), step, recipe)
        self.log.info("packed", step=step, tokens=counts.packed_tokens, route_conflicts=counts.route_conflicts)
        return counts, *batches
