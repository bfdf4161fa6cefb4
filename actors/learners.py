"""The learner's ranks, as the coordinator sees them: each call goes to all."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ray.util import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.learner import Learner
from actors.messages import Handle, UpdateReport
from campaign.hardware import Layout
from campaign.ledger import Ledger
from campaign.settings import Campaign


class Learners:
    def __init__(self, settings: Campaign, layout: Layout, spawn: Callable[..., Handle]) -> None:
        self._settings, gpus = settings, layout.learner_gpus
        if layout.ranks == 1 and gpus < 1:
            self.handles = [spawn(Learner, gpus=gpus, computes=True)]
            return
        group = placement_group([{"GPU": gpus} if gpus else {"CPU": 0.01}] * layout.ranks, strategy="PACK")
        places = (PlacementGroupSchedulingStrategy(group, rank) for rank in range(layout.ranks))
        self.handles = [
            spawn(Learner, number=rank, gpus=gpus, computes=True, scheduling_strategy=place)
            for rank, place in enumerate(places)
        ]

    async def ask(self, method: str, *arguments: object) -> Any:
        """Returns the first rank's answer."""
        return (await asyncio.gather(*(handle.ask(method, *arguments) for handle in self.handles)))[0]

    async def start(self, threads: int, checkpoint: int) -> None:
        """The ranks meet in a file of the run's folder, which they all see."""
        meeting, count = self._settings.run_dir.resolve() / "logs" / f".ranks-{secrets.token_hex(4)}", len(self.handles)
        starting = enumerate(self.handles)
        await asyncio.gather(
            *(h.ask("start", threads, checkpoint, rank, count, f"file://{meeting}") for rank, h in starting)
        )

    async def update(self, batches: Sequence[Any], learning_rate: float, policy_moves: bool) -> UpdateReport:
        pairs = zip(self.handles, batches, strict=True)
        return (await asyncio.gather(*(h.ask("update", batch, learning_rate, policy_moves) for h, batch in pairs)))[0]

    async def connect(self, engine: Handle) -> None:
        workers = await engine.ask("workers")
        await asyncio.gather(*(h.wait("connect", h.actor.connect.remote(engine, workers)) for h in self.handles))

    async def export(self, folder: Path) -> None:
        await self.ask("snapshot", False)
        await self.ask("write", False, str(folder))

    async def write_checkpoint(self, step: int) -> None:
        """Of the latest snapshot."""
        with Ledger(self._settings.run_dir.resolve()).checkpoints.writing(
            step, self._settings.learner.keep_checkpoints
        ) as folder:
            await self.ask("write", True, str(folder))
