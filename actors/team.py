"""The actors of one campaign, and each piece of work that the coordinator gives them."""

import asyncio
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors.base import Actor
from actors.engines import Engines
from actors.learners import Learners
from actors.memory import KEEP_FREED_MEMORY
from actors.messages import Assignment, BatchCounts, Handle, Recipe, Summary, UpdateReport, death
from actors.proxy import ProxyActor
from actors.rollout import RewardActor, SandboxActor, TreeAssembler
from campaign.hardware import Hardware, lay_out
from campaign.setup import Setup
from grading.verifier import DEFAULT_TIMEOUT
from trees.errors import Failure
from trees.wire import unpack


class Team:
    """What has whole GPUs runs wherever those are. The rest is on the coordinator's node."""

    def __init__(self, setup: Setup, training: bool, stand_ins: Mapping[str, type[Actor]]) -> None:
        self._stand_ins = stand_ins
        self._setup, self._settings, self._handles = setup, setup.settings, list[Handle]()
        self.layout = layout = lay_out(setup.settings, setup.model.shape, cluster_hardware(), training)
        self._learners = Learners(setup.settings, layout, self._spawn) if training else None
        self._engines = Engines(setup, layout, self._spawn, self._learners)
        self._proxy = self._spawn(ProxyActor, self._engines.handles)
        self._sandbox = self._spawn(SandboxActor, self._proxy)
        self._reward = self._spawn(RewardActor)
        self._assembler = self._spawn(TreeAssembler)

    async def start(self, checkpoint: int) -> float:
        """Returns how many full contexts the engines' caches hold, or 0 if that is not known."""
        # Two torch processes that each take every core are several times slower than with half each.
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        threads = max(1, cores // (self.layout.ranks + 1))
        learners = asyncio.ensure_future(
            self._learners.start(threads, checkpoint) if self._learners else asyncio.sleep(0)
        )
        cache_tokens, _, _ = await asyncio.gather(
            self._engines.start(threads, learners), learners, self._proxy.ask("start")
        )
        return cache_tokens / self._setup.model.context_length

    async def watch(self) -> None:
        """Raise as soon as any actor dies."""

        async def watch_one(handle: Handle) -> None:
            try:
                await handle.actor.live.remote()
            except RayTaskError as error:
                raise error.cause from None
            except RayError as error:
                raise death(handle.name, error) from error

        await asyncio.gather(*map(watch_one, self._handles))

    async def roll_out(self, assignment: Assignment) -> Summary:
        """Sandbox, reward, assembler. The rollout is in the ledger when this returns."""
        episode, workspace = self._sandbox.send("run", assignment, results=2)
        score = self._reward.send("score", assignment, episode, workspace)
        summary = self._assembler.send("assemble", assignment, episode, score)
        verifier = assignment.task.verifier
        verifying = self._settings.sandbox.verify_timeout or (verifier and verifier.timeout) or DEFAULT_TIMEOUT
        return unpack(await self._sandbox.wait(f"run({assignment.id})", summary, assignment.timeout + 3 * verifying))

    def prefetch(self, assignments: Sequence[Assignment]) -> None:
        """Start on the images that these will need."""
        if images := dict.fromkeys(filter(None, (a.harness.image or a.task.place.image for a in assignments))):
            self._sandbox.send("prefetch", tuple(images))

    async def learn(
        self, step: int, rollout_ids: Sequence[str], learning_rate: float
    ) -> tuple[BatchCounts, UpdateReport]:
        settings, shape, critic = self._settings.learner, self._setup.model.shape, self._settings.algorithm == "ppo"
        assert self._learners and shape
        recipe = Recipe(critic, bool(settings.kl), settings.minibatches, self.layout.ranks, shape.span)
        packed, *batches = self._assembler.send("batch", step, rollout_ids, recipe, results=1 + recipe.ranks)
        counts = unpack(await self._assembler.wait("batch", packed))
        if counts.staleness > self._settings.max_staleness:
            raise Failure(f"update {step} was about to train on a token {counts.staleness} updates old")
        return counts, await self._learners.update(batches, learning_rate, not critic or step > settings.critic_warmup)

    async def publish(self, version: int, changed: bool) -> None:
        await self._engines.publish(version, changed)

    async def check_agreement(self, version: int) -> None:
        await self._engines.check_agreement(version)

    async def snapshot(self) -> None:
        assert self._learners
        await self._learners.ask("snapshot", True)

    async def save(self, step: int) -> None:
        """Write the latest snapshot. Updates may go on meanwhile."""
        assert self._learners
        await self._learners.write_checkpoint(step)

    def _spawn(
        self,
        kind: type[Actor],
        *peers: object,
        number: int = 0,
        gpus: float = 0,
        computes: bool = False,
        **options: Any,
    ) -> Handle:
        name, here = f"{kind.__name__}-{number}" if number else kind.__name__, ray.get_runtime_context().get_node_id()
        if not gpus:
            options.setdefault("scheduling_strategy", NodeAffinitySchedulingStrategy(here, soft=False))
            options["runtime_env"] = {"env_vars": KEEP_FREED_MEMORY} if computes else None
        remote: Any = ray.remote(self._stand_ins.get(kind.__name__, kind))
        # The coordinator's slots bound the work.
        actor = remote.options(name=name, num_cpus=0, num_gpus=gpus, max_concurrency=1 << 16, **options)
        self._handles.append(Handle(name, actor.remote(self._setup, *peers), self._settings.patience))
        return self._handles[-1]


def cluster_hardware() -> Hardware:
    """The GPUs that have joined. They are taken to be alike."""

    def gpu_bytes() -> int:
        import torch

        return torch.cuda.get_device_properties(0).total_memory

    if not (gpus := int(ray.cluster_resources().get("GPU", 0))):
        return Hardware()
    try:
        return Hardware(gpus, ray.get(ray.remote(gpu_bytes).options(num_gpus=0.5, num_cpus=0).remote(), timeout=600))
    except (RayError, TimeoutError) as error:
        raise Failure(f"Ray has {gpus} GPUs, but none was free and working in torch: {str(error)[-300:]}") from error
