"""The ProxyActor, and the plain interfaces by which it reaches engines, and sandboxes reach it."""

from collections.abc import Sequence
from dataclasses import dataclass

from actors.base import Actor
from actors.messages import Access, Capture, Handle, Sample, SampleRequest, message
from campaign.setup import Setup
from proxy.replicas import Replicas
from trees.filters import SideSign


@dataclass(frozen=True)
class RemoteEngine:
    engine: Handle

    async def sample(self, request: SampleRequest) -> Sample:
        return await self.engine.ask("sample", request)

    async def cancel(self, request_id: str) -> None:
        await self.engine.ask("cancel", request_id)


class ProxyActor(Actor):
    def __init__(self, setup: Setup, engines: Sequence[Handle]) -> None:
        super().__init__(setup)
        self._engine = Replicas(list(map(RemoteEngine, engines))) if engines else None

    @message
    async def start(self) -> None:
        self._recorder = await self.setup.recorder(self._engine).__aenter__()
        self.log.info("started")

    @message
    async def open(self, seed: str, side_signs: Sequence[SideSign], group: str) -> Access:
        return await self._recorder.open(seed, side_signs, group)

    @message
    async def waited(self, key: str) -> float:
        return await self._recorder.waited(key)

    @message
    async def close(self, key: str) -> Capture:
        return await self._recorder.close(key)


@dataclass(frozen=True)
class RemoteRecorder:
    proxy: Handle

    async def open(self, seed: str, side_signs: Sequence[SideSign] = (), group: str = "") -> Access:
        return await self.proxy.ask("open", seed, side_signs, group)

    async def waited(self, key: str) -> float:
        return await self.proxy.ask("waited", key)

    async def close(self, key: str) -> Capture:
        return await self.proxy.ask("close", key)
