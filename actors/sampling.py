"""The actors behind a harness's model calls, and the plain interfaces by which others reach them.

Each imports torch or `transformers` only as it starts, which spares the coordinator both.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from actors.base import Actor
from actors.messages import Access, Capture, Handle, Sample, SampleRequest, message
from actors.weights import Arrays, from_arrays
from campaign.setup import Setup
from trees.filters import SideSign


class EngineActor(Actor):
    @message
    async def start(self, threads: int) -> None:
        import torch

        from proxy.embedded.engine import EmbeddedEngine

        torch.set_num_threads(threads)
        self._engine = EmbeddedEngine.load(self.setup.model, self.settings.engine.cache_tokens)
        self.log.info("started", cache_tokens=self._engine.sampler.cache.capacity, threads=threads)

    @message
    async def sample(self, request: SampleRequest) -> Sample:
        return await self._engine.sample(request)

    @message
    async def cancel(self, request_id: str) -> None:
        await self._engine.cancel(request_id)

    async def set_weights(self, version: int, weights: Arrays | None) -> None:
        await self._engine.set_weights(version, from_arrays(weights) if weights else None)
        self.log.info("serving", version=version, computed_tokens=self._engine.sampler.computed_tokens)


@dataclass(frozen=True)
class RemoteEngine:
    engine: Handle

    async def sample(self, request: SampleRequest) -> Sample:
        return await self.engine.ask("sample", request)

    async def cancel(self, request_id: str) -> None:
        await self.engine.ask("cancel", request_id)


class ProxyActor(Actor):
    def __init__(self, setup: Setup, engine: Handle | None) -> None:
        super().__init__(setup)
        self._engine = RemoteEngine(engine) if engine else None

    @message
    async def start(self) -> None:
        self._recorder = await self.setup.recorder(self._engine).__aenter__()
        self.log.info("started")

    @message
    async def open(self, seed: str, side_signs: Sequence[SideSign]) -> Access:
        return await self._recorder.open(seed, side_signs)

    @message
    async def waited(self, key: str) -> float:
        return await self._recorder.waited(key)

    @message
    async def close(self, key: str) -> Capture:
        return await self._recorder.close(key)


@dataclass(frozen=True)
class RemoteRecorder:
    proxy: Handle

    async def open(self, seed: str, side_signs: Sequence[SideSign] = ()) -> Access:
        return await self.proxy.ask("open", seed, side_signs)

    async def waited(self, key: str) -> float:
        return await self.proxy.ask("waited", key)

    async def close(self, key: str) -> Capture:
        return await self.proxy.ask("close", key)
