"""The actors of one campaign, and each piece of work that the coordinator gives them."""

import asyncio
import os
import sys
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors.base import Actor
from actors.learner import Learner
from actors.memory import KEEP_FREED_MEMORY
from actors.messages import Assignment, BatchCounts, Handle, Summary, UpdateReport, death
from actors.rollout import RewardActor, SandboxActor, TreeAssembler
from actors.sampling import EngineActor, ProxyActor
from campaign.setup import Setup
from grading.verifier import DEFAULT_TIMEOUT
from trees.errors import Failure
from trees.wire import unpack


class Team:
    """All on the coordinator's node, where the run's folder and the model's are."""

    def __init__(self, setup: Setup, training: bool) -> None:
        self._setup, self._training = setup, training
        self._node = ray.get_runtime_context().get_node_id()
        self._handles: list[Handle] = []
        gpus = next(node["Resources"].get("GPU", 0) for node in ray.nodes() if node["NodeID"] == self._node)
        share = min(1, gpus / 2 if training else gpus)
        device = {"num_gpus": share} if share else {"runtime_env": {"env_vars": KEEP_FREED_MEMORY}}
        self._engine = None if setup.settings.engine.url else self._spawn(EngineActor, **device)
        if training:
            self._learner = self._spawn(Learner, **device)
        self._proxy = self._spawn(ProxyActor, self._engine)
        self._sandbox = self._spawn(SandboxActor, self._proxy)
        self._reward = self._spawn(RewardActor)
        self._assembler = self._spawn(TreeAssembler)

    async def start(self, checkpoint: int) -> None:
        # Two torch processes that each take every core are several times slower than with half each.
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        threads = max(1, cores // 2) if self._training else cores
        starting = [self._proxy.ask("start")]
        if self._engine:
            starting.append(self._engine.ask("start", threads))
        if self._training:
            starting.append(self._learner.ask("start", threads, checkpoint))
        self._pack_tokens = (await asyncio.gather(*starting))[-1]

    async def watch(self) -> None:
        """Raise as soon as any actor dies."""

        async def watch_one(handle: Handle) -> None:
            try:
                await handle.actor.live.remote()
            except RayError as error:
                raise death(handle.name, error) from error

        await asyncio.gather(*map(watch_one, self._handles))

    async def roll_out(self, assignment: Assignment) -> Summary:
        """Sandbox, reward, assembler. The rollout is in the ledger when this returns."""
        episode, workspace = self._sandbox.send("run", assignment, results=2)
        score = self._reward.send("score", assignment, episode, workspace)
        summary = self._assembler.send("assemble", assignment, episode, score)
        verifier = assignment.task.verifier
        verifying = self._setup.settings.sandbox.verify_timeout or (verifier and verifier.timeout) or DEFAULT_TIMEOUT
        seconds = assignment.timeout + 3 * verifying
        return unpack(await self._sandbox.wait(f"run({assignment.id})", summary, seconds))

    def prefetch(self, assignments: Sequence[Assignment]) -> None:
        """Start on the images that these will need."""
        if images := dict.fromkeys(filter(None, (a.harness.image or a.task.place.image for a in assignments))):
            self._sandbox.send("prefetch", tuple(images))

    async def learn(
        self, step: int, rollout_ids: Sequence[str], learning_rate: float
    ) -> tuple[BatchCounts, UpdateReport]:
        packs, packed = self._assembler.send("batch", step, rollout_ids, self._pack_tokens, results=2)
        counts = unpack(await self._assembler.wait("batch", packed))
        if counts.staleness > self._setup.settings.max_staleness:
            raise Failure(f"update {step} was about to train on a token {counts.staleness} updates old")
        return counts, await self._learner.ask("update", packs, learning_rate)

    async def publish(self, version: int, changed: bool) -> None:
        assert self._engine
        weights = self._learner.actor.weights.remote() if changed else None
        await self._engine.wait("set_weights", self._engine.actor.set_weights.remote(version, weights))

    async def save(self, step: int) -> None:
        await self._learner.ask("save", step)

    def _spawn(self, kind: type[Actor], *peers: Handle | None, **options: Any) -> Handle:
        remote: Any = ray.remote(kind)
        actor = remote.options(
            name=kind.__name__,
            num_cpus=0,
            max_concurrency=1 << 16,  # the coordinator's slots bound the work
            scheduling_strategy=NodeAffinitySchedulingStrategy(self._node, soft=False),
            **options,
        ).remote(self._setup, *peers)
        self._handles.append(Handle(kind.__name__, actor, self._setup.settings.patience))
        return self._handles[-1]
