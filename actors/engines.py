"""The engine's replicas, as the coordinator sees them: how they start, and how new weights reach them."""

import asyncio
import shutil
from collections.abc import Callable

from actors.engine import EngineActor
from actors.learners import Learners
from actors.messages import Handle
from campaign.hardware import Layout
from campaign.setup import Setup
from trees.errors import Failure

# The mean gap in log-probability that rounding can explain.
TOLERANCES = {"float32": 0.01, "bfloat16": 0.2, "auto": 0.2}


class Engines:
    def __init__(self, setup: Setup, layout: Layout, spawn: Callable[..., Handle], learners: Learners | None) -> None:
        self._settings, self._layout, self._learners = setup.settings, layout, learners
        self._routes = bool(learners and setup.model.shape and setup.model.shape.all_inner > setup.model.shape.inner)
        self._folder = setup.settings.run_dir.resolve() / "weights"
        options = {"gpus": layout.engine_gpus, "computes": layout.engine == "embedded"}
        self.handles = [spawn(EngineActor, number=replica, **options) for replica in range(layout.replicas)]

    async def start(self, threads: int, learners_started: "asyncio.Future[None]") -> int:
        """Returns the size of all their caches, in tokens."""
        layout, learners = self._layout, self._learners
        lora_rank = self._settings.learner.lora_rank if learners else None
        if layout.engine == "embedded":
            if layout.shares_base:
                await learners_started
            base = await learners.ask("base") if learners and layout.shares_base else None
            return await self.handles[0].ask("start_embedded", threads, lora_rank, base)
        options = layout.tensor_parallel, lora_rank, self._routes, layout.transfer == "nccl"
        sizes = await asyncio.gather(
            *(h.ask("start_vllm", replica, *options) for replica, h in enumerate(self.handles))
        )
        await learners_started
        if learners and layout.transfer == "nccl":
            for handle in self.handles:
                await learners.connect(handle)
        if lora_rank:  # or replies begun on the base model would end on it, whatever the version
            await self.publish(0, changed=True)
        return sum(sizes)

    async def publish(self, version: int, changed: bool) -> None:
        learners, engines = self._learners, self.handles
        assert learners
        if self._layout.transfer == "memory":
            weights = [rank.actor.weights.remote() for rank in learners.handles] if changed else [None]
            await engines[0].wait("set_weights", engines[0].actor.set_weights.remote(version, weights[0]))
        elif changed and self._layout.transfer == "nccl":
            for replica, engine in enumerate(engines):
                await engine.ask("begin_change", version)
                await learners.ask("send", replica)
                await engine.ask("end_change")
        else:
            folder = self._folder / f"version-{version}" if changed else None
            if folder:
                await learners.export(folder)
            await asyncio.gather(*(engine.ask("load", version, folder and str(folder)) for engine in engines))
            for older in set(self._folder.glob("version-*")) - {folder} if folder else ():
                await asyncio.to_thread(shutil.rmtree, older, ignore_errors=True)

    async def check_agreement(self, version: int) -> None:
        """vLLM is another implementation, and takes weights by name. So the learner scores a reply from each."""
        if self._layout.engine != "vllm" or not self._learners:
            return
        for engine in self.handles:
            request, sample = engine.send("probe", version, results=2)
            await engine.wait("probe", sample)
            if not (gap := await self._learners.ask("gap", request, sample)) <= TOLERANCES[self._settings.dtype]:
                raise Failure(
                    f"at version {version}, {engine.name} and the learner differ by {gap:.3f} in log-probability. "
                    "Does vLLM serve this model, with --logprobs-mode processed_logprobs?"
                )
