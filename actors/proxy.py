"""The ProxyActor, and the plain interfaces by which it reaches engines, and sandboxes reach it."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import ray

from actors.base import Actor
from actors.messages import Access, Capture, Handle, Sample, SampleRequest, message
from campaign.setup import Setup
from proxy.recorder import Recorder
from proxy.replicas import Replicas
from trees.filters import SideSign
from worlds.steering import Script


@dataclass(frozen=True)
class RemoteEngine:
    engine: Handle

    async def sample(self, request: SampleRequest) -> Sample:
        """If the engine is restarted, Ray asks it again. The time that this loses is not the agent's."""
        started = time.monotonic()
        sample, seconds = await self.engine.ask("sample", request)
        return replace(sample, waited=sample.waited + max(0.0, time.monotonic() - started - seconds))

    async def cancel(self, request_id: str) -> None:
        await self.engine.ask("cancel", request_id)


class ProxyActor(Actor):
    def __init__(self, setup: Setup, engines: Sequence[Handle], reward: Handle) -> None:
        super().__init__(setup)
        self._referee = partial(reward.ask, "may_go_on")
        self._engine = Replicas(list(map(RemoteEngine, engines))) if engines else None
        self._starting: asyncio.Task[Recorder] | None = None

    @message
    async def start(self) -> None:
        await self._recorder()

    @message
    async def open(self, seed: str, side_signs: Sequence[SideSign], group: str, script: Script | None) -> Access:
        return await (await self._recorder()).open(seed, side_signs, group, script)

    @message
    async def latest(self, key: str) -> int:
        return await (await self._recorder()).latest(key)

    @message
    async def waited(self, key: str) -> float:
        return await (await self._recorder()).waited(key)

    @message
    async def close(self, key: str) -> Capture:
        return await (await self._recorder()).close(key)

    def _recorder(self) -> asyncio.Future[Recorder]:
        """After a restart, any call may be the first."""

        async def start() -> Recorder:
            context = ray.get_runtime_context()
            journals = Path(context.get_temp_dir(), f"arborl-proxy-{context.get_actor_id()}")
            setup = self.local_setup()
            recorder = await setup.recorder(setup.responder(self._engine), journals, self._referee).__aenter__()
            self.log.info("started")
            return recorder

        self._starting = self._starting or asyncio.create_task(start())
        return asyncio.shield(self._starting)


@dataclass(frozen=True)
class RemoteRecorder:
    proxy: Handle

    async def open(
        self, seed: str, side_signs: Sequence[SideSign] = (), group: str = "", script: object = None
    ) -> Access:
        return await self.proxy.ask("open", seed, side_signs, group, script)

    async def latest(self, key: str) -> int:
        return await self.proxy.ask("latest", key)

    async def waited(self, key: str) -> float:
        return await self.proxy.ask("waited", key)

    async def close(self, key: str) -> Capture:
        return await self.proxy.ask("close", key)
