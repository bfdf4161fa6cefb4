"""The actors that a rollout passes through: sandbox, reward and assembler. None has state that a restart would miss."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from actors.base import Actor
from actors.messages import Assignment, Batch, BatchCounts, Episode, Handle, Recipe, Score, Summary, message
from actors.proxy import RemoteRecorder
from campaign.hardware import node_slots
from campaign.ledger import Ledger
from campaign.rollouts import assemble, run_episode, score_episode
from campaign.setup import Setup
from learner.batch import build_batch
from sandboxes import contexts
from sandboxes.harness import Harness
from sandboxes.installs import Install
from sandboxes.job import Image, SandboxFault


class SandboxActor(Actor):
    def __init__(self, setup: Setup, proxy: Handle) -> None:
        super().__init__(setup)
        self._sandbox, self._proxy = setup.sandbox(), RemoteRecorder(proxy)

    @message
    async def prepare(self, images: bool, installs: tuple[Install, ...], harnesses: tuple[Harness, ...]) -> int:
        """Make this node ready. Returns how many rollouts it takes at once."""
        await asyncio.to_thread(self.check_storage)
        await self._sandbox.require(images, installs)
        return self.settings.sandbox.slots or node_slots(harnesses)

    @message
    async def fetch(self, image: Image, archive: bytes) -> None:
        if archive:
            await asyncio.to_thread(contexts.receive, image.context, archive, self._sandbox.label)
        with suppress(SandboxFault):  # it is then a fault of each rollout that needs it
            await self._sandbox.docker.images.ensure(image)

    @message
    async def run(self, assignment: Assignment) -> tuple[Episode, bytes]:
        episode, workspace = await run_episode(assignment, self._sandbox, self._proxy, self.setup.sampling)
        self.log.info("ran", rollout=assignment.id, outcome=episode.outcome, seconds=round(episode.seconds, 2))
        return episode, workspace


class RewardActor(Actor):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._sandbox, self._judge = setup.sandbox(), setup.judge()
        self._sandbox.limit(4 * (os.cpu_count() or 1))  # a crowded verifier would run out of time

    @message
    async def score(self, assignment: Assignment, episode: Episode, workspace: bytes) -> Score:
        started = time.monotonic()
        score = await score_episode(assignment.task, episode, workspace, self._sandbox, self._judge)
        self.log.info("scored", rollout=assignment.id, reward=score.reward, broke_scorer=score.broke_scorer)
        return replace(score, seconds=time.monotonic() - started)


class TreeAssembler(Actor):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._ledger, self._readers = Ledger(self.settings.run_dir), ThreadPoolExecutor(16)

    @message
    async def assemble(self, assignment: Assignment, episode: Episode, score: Score) -> Summary:
        rollout = replace(assemble(assignment, episode, score), node=self.address)
        await asyncio.to_thread(self._ledger.write_rollout, rollout)
        return Summary.of(rollout)

    @message
    async def batch(self, step: int, rollout_ids: tuple[str, ...], recipe: Recipe) -> tuple[BatchCounts | Batch, ...]:
        """The counts, and then each rank's batch."""
        batches, counts = await asyncio.to_thread(
            build_batch, self._readers.map(self._ledger.rollout, rollout_ids), step, recipe
        )
        self.log.info("packed", step=step, tokens=counts.packed_tokens, route_conflicts=counts.route_conflicts)
        return counts, *batches
