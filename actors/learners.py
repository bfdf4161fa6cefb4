"""The learner's ranks, as the coordinator sees them: each call goes to all, and if one dies all are replaced."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.learner import Learner
from actors.messages import Handle, UpdateReport
from campaign.hardware import Layout
from trees.errors import Failure


class Learners:
    def __init__(self, layout: Layout, spawn: Callable[..., Handle]) -> None:
        self._layout, self._spawn, gpus = layout, spawn, layout.learner_gpus
        self.handles: list[Handle] = []
        self.step: int | None = None  # the updates in its weights, if that is known
        bundles: list[dict[str, float]] = [{"GPU": gpus} if gpus else {"CPU": 0.01}] * layout.ranks
        self._group = placement_group(bundles, strategy="PACK") if layout.ranks > 1 or gpus >= 1 else None

    def replace(self) -> None:
        for handle in self.handles:
            ray.kill(handle.actor)
        self.handles, self.step = [self._spawn_rank(rank) for rank in range(self._layout.ranks)], None

    async def load(self, threads: int, checkpoint: int) -> None:
        meeting, count = await self.handles[0].ask("meeting"), len(self.handles)
        await self._all(h.ask("load", threads, checkpoint, rank, count, meeting) for rank, h in enumerate(self.handles))
        self.step = checkpoint

    async def ask(self, method: str, *arguments: object) -> Any:
        """Returns the first rank's answer."""
        return await self._all(handle.ask(method, *arguments) for handle in self.handles)

    async def update(self, step: int, batches: Sequence[Any], learning_rate: float, policy_moves: bool) -> UpdateReport:
        pairs, self.step = zip(self.handles, batches, strict=True), None
        report = await self._all(h.ask("update", batch, learning_rate, policy_moves) for h, batch in pairs)
        self.step = step
        return report

    async def connect(self, engine: Handle) -> None:
        workers = await engine.ask("workers")
        await self._all(h.wait("connect", h.send("connect", engine, workers, raw=True)) for h in self.handles)

    async def export(self, folder: Path) -> None:
        await self.ask("snapshot", False)
        await self.ask("write", False, str(folder))

    async def _all(self, calls: Iterable[Awaitable[Any]]) -> Any:
        try:
            return (await asyncio.gather(*calls))[0]
        except Failure:
            self.step = None
            await asyncio.sleep(2 * (len(self.handles) > 1))  # if a rank has died, its death is the better reason
            raise

    def _spawn_rank(self, rank: int) -> Handle:
        place = {"scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, rank)} if self._group else {}
        suffix = f"-{rank}" if rank else ""
        return self._spawn(
            Learner, suffix=suffix, gpus=self._layout.learner_gpus, computes=True, max_restarts=0, **place
        )
