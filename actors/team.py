"""The actors of one campaign, and each piece of work that the coordinator gives them."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors.base import Actor
from actors.engines import Engines
from actors.learners import Learners
from actors.memory import KEEP_FEW_KERNELS, KEEP_FREED_MEMORY
from actors.messages import BatchCounts, Handle, Recipe, UpdateReport
from actors.stations import Stations
from campaign.hardware import NO_LIMIT, Hardware, cache_slots, lay_out
from campaign.plan import Plan
from campaign.progress import Progress
from campaign.settings import Campaign
from campaign.setup import Setup
from learner.gigpo import Gigpo
from trees.errors import Failure
from trees.machine import cores
from trees.racing import until_first_ends
from trees.wire import unpack


class Team:
    """Engines and learners run wherever the GPUs are, or else on the coordinator's node."""

    def __init__(self, plan: Plan, setup: Setup, progress: Progress, stand_ins: Mapping[str, type[Actor]]) -> None:
        self._setup, self._settings, self._stand_ins, self._spawned = setup, setup.settings, stand_ins, Counter[str]()
        self.layout = layout = lay_out(setup.settings, setup.model.shape, cluster_hardware(), plan.trains)
        self._learners = Learners(layout, self._spawn) if plan.trains else None
        self._engines = Engines(setup, layout, self._spawn, self._learners)
        self.stations = Stations(plan, setup, self._spawn, self._engines.handles, progress)
        self.roll_out, self.prefetch = self.stations.roll_out, self.stations.prefetch
        self.check_agreement = self._engines.check_agreement
        self._present = asyncio.Event()  # the actors that `watch` is to watch

    async def start(self, checkpoint: int, version: int) -> int:
        """Start whatever is not running. Returns the updates that the learner has: all, or those of the checkpoint."""
        # Two torch processes that each take every core are several times slower than with half each.
        threads, learners = max(1, cores() // (self.layout.ranks + 1)), self._learners
        # After a transfer by NCCL was cut, either side may be waiting in it still.
        reloading = learners and (learners.step != version or self.layout.transfer == "nccl")
        if learners and reloading:
            if learners.handles and (self.layout.shares_base or self.layout.transfer == "nccl"):
                await self._engines.restart()
            learners.replace()
        await asyncio.gather(*(engine.ask("start") for engine in self._engines.handles))
        self._present.set()
        async with asyncio.TaskGroup() as starting:
            loaded = starting.create_task(
                learners.load(threads, checkpoint) if learners and reloading else asyncio.sleep(0)
            )
            cache_tokens = await self._engines.start(threads, loaded)
        if not learners:
            await self._engines.publish(0, changed=False)
        self.stations.set_limit(
            NO_LIMIT if self._settings.sandbox.slots else cache_slots(cache_tokens, self._setup.model.context_length)
        )
        return checkpoint if reloading else version

    async def watch(self) -> None:
        """Raise as soon as an engine or a learner dies."""

        async def watch_one(handle: Handle) -> None:
            death = await handle.death()
            if self._learners and handle in self._learners.handles:
                self._learners.step = None
            raise death

        try:
            await self._present.wait()
            handles = [*self._engines.handles, *(self._learners.handles if self._learners else ())]
            await until_first_ends(*map(watch_one, handles), asyncio.Event().wait())
        finally:
            self._present.clear()

    async def learn(
        self, step: int, rollout_ids: Sequence[str], learning_rate: float
    ) -> tuple[BatchCounts, UpdateReport]:
        settings, shape, critic = self._settings.learner, self._setup.model.shape, self._settings.algorithm == "ppo"
        assert self._learners and shape
        assembler = self.stations.assembler
        recipe = recipe_of(self._settings, self.layout.ranks, shape.span)
        packed, *batches = assembler.send("batch", step, rollout_ids, recipe, results=1 + recipe.ranks)
        counts = unpack(await assembler.wait("batch", packed))
        if counts.staleness > self._settings.max_staleness:
            raise Failure(f"update {step} was about to train on a token {counts.staleness} updates old")
        return counts, await self._learners.update(
            step, batches, learning_rate, not critic or step > settings.critic_warmup
        )

    async def publish(self, version: int, changed: bool) -> None:
        # Version 0 is what the engines loaded. But a reply begun without its adapter would end without it.
        await self._engines.publish(version, changed and bool(version or self._settings.learner.lora_rank))

    async def snapshot(self) -> None:
        assert self._learners
        await self._learners.ask("snapshot", True)

    async def save(self, folder: Path) -> None:
        """Write the latest snapshot. Updates may go on meanwhile."""
        assert self._learners
        await self._learners.ask("write", True, str(folder))

    def _spawn(
        self,
        kind: type[Actor],
        *peers: object,
        suffix: str = "",
        node: str = "",
        gpus: float = 0,
        computes: bool = False,
        **options: Any,
    ) -> Handle:
        name = kind.__name__ + suffix
        self._spawned[name] += 1
        options = {
            "max_restarts": -1,
            "runtime_env": {"env_vars": KEEP_FREED_MEMORY | KEEP_FEW_KERNELS} if computes and not gpus else None,
        } | options
        if not gpus:
            place = NodeAffinitySchedulingStrategy(node or ray.get_runtime_context().get_node_id(), soft=False)
            options.setdefault("scheduling_strategy", place)
        remote: Any = ray.remote(self._stand_ins.get(kind.__name__, kind))
        # One that it replaces may not have given up its name yet.
        listed = name if self._spawned[name] == 1 else f"{name}#{self._spawned[name]}"
        # The stations' slots bound the work.
        actor = remote.options(name=listed, num_cpus=0, num_gpus=gpus, max_concurrency=1 << 16, **options)
        return Handle(name, actor.remote(self._setup, *peers), self._settings.patience, bool(options["max_restarts"]))


def recipe_of(settings: Campaign, ranks: int, span: float) -> Recipe:
    learner, checklist, given = settings.learner, settings.checklist, settings.gigpo
    gigpo = Gigpo(given.gamma, given.omega, given.normalize, given.similarity if given.anchors == "similar" else 1.0)
    advantages = checklist.level, checklist.weight, gigpo if settings.algorithm == "gigpo" else None
    return Recipe(settings.algorithm == "ppo", bool(learner.kl), learner.minibatches, ranks, span, *advantages)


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
