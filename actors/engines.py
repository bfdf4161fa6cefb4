"""The engine's replicas, as the coordinator sees them: how they start, and how new weights reach them."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable

import ray

from actors.engine import EngineActor
from actors.learners import Learners
from actors.messages import Handle
from campaign.hardware import Layout
from campaign.setup import Setup
from trees.errors import Failure
from trees.storage import remove

# The mean gap in log-probability that rounding can explain.
TOLERANCES = {"float32": 0.01, "bfloat16": 0.2, "auto": 0.2}


class Engines:
    def __init__(self, setup: Setup, layout: Layout, spawn: Callable[..., Handle], learners: Learners | None) -> None:
        self._settings, self._layout, self._learners = setup.settings, layout, learners
        self._routes = bool(learners and setup.model.shape and setup.model.shape.all_inner > setup.model.shape.inner)
        self._folder = setup.settings.run_dir / "weights"
        options = {"gpus": layout.engine_gpus, "computes": layout.engine == "embedded"}
        self.handles = [spawn(EngineActor, suffix=f"-{n}" if n else "", **options) for n in range(layout.replicas)]
        self._once = [handle.once for handle in self.handles]  # one that was restarted must first be started again

    async def start(self, threads: int, learners_loaded: Awaitable[None]) -> int:
        """Start those that are new or have been restarted. Returns the size of all their caches, in tokens."""
        layout, learners = self._layout, self._learners
        lora_rank = self._settings.learner.lora_rank if learners else None
        if layout.shares_base:
            await learners_loaded

        async def start(replica: int, engine: Handle) -> int:
            if size := await engine.ask("cache_tokens"):
                return size
            if layout.engine == "embedded":
                base = await learners.ask("base") if learners and layout.shares_base else None
                return await engine.once.ask("start_embedded", threads, lora_rank, base)
            return await engine.once.ask(
                "start_vllm", replica, layout.tensor_parallel, lora_rank, self._routes, layout.transfer == "nccl"
            )

        sizes = await asyncio.gather(*(start(*pair) for pair in enumerate(self.handles)))
        await learners_loaded
        if learners and layout.transfer == "nccl":
            for engine in self._once:
                await learners.connect(engine)
        return sum(sizes)

    async def restart(self) -> None:
        for handle in self.handles:
            await handle.ask("start")
            ray.kill(handle.actor, no_restart=False)
            await handle.death()

    async def publish(self, version: int, changed: bool) -> None:
        learners, engines = self._learners, self._once
        if self._layout.transfer == "memory":
            weights = [rank.send("weights") for rank in learners.handles] if learners and changed else [None]
            for engine in engines:
                await engine.wait("set_weights", engine.send("set_weights", version, weights[0], raw=True))
        elif learners and changed and self._layout.transfer == "nccl":
            for engine in engines:
                await engine.ask("begin_change", version)
                await learners.ask("send", engine.name)
                await engine.ask("end_change")
        elif learners and changed:
            await learners.export(folder := self._folder / f"version-{version}-{secrets.token_hex(3)}")
            await asyncio.gather(*(engine.ask("load", version, str(folder)) for engine in engines))
            for older in set(self._folder.glob("version-*")) - {folder}:
                await asyncio.to_thread(remove, older)
        else:
            await asyncio.gather(*(engine.ask("load", version, None) for engine in engines))

    async def check_agreement(self, version: int) -> None:
        """vLLM is another implementation, and takes weights by name. So the learner scores a reply from each."""
        if self._layout.engine != "vllm" or not self._learners:
            return
        for engine in self._once:
            request, sample = engine.send("probe", version, results=2)
            await engine.wait("probe", sample)
            if not (gap := await self._learners.ask("gap", request, sample)) <= TOLERANCES[self._settings.dtype]:
                raise Failure(
                    f"at version {version}, {engine.name} and the learner differ by {gap:.3f} in log-probability. "
                    "Does vLLM serve this model, with --logprobs-mode processed_logprobs?"
                )
