"""The actors behind a harness's model calls, and the plain interfaces by which others reach them.

Each imports torch or `transformers` only as it starts, which spares the coordinator both.
"""

from dataclasses import dataclass

from actors.base import Actor, Setup
from actors.messages import Access, Capture, Handle, Sample, SampleRequest, message
from actors.weights import Arrays, from_arrays
from proxy.recorder import Recorder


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
    def __init__(self, setup: Setup, engine: Handle) -> None:
        super().__init__(setup)
        self._engine = RemoteEngine(engine)

    @message
    async def start(self) -> None:
        from proxy.rendering.load import load_renderer

        renderer = load_renderer(self.setup.model)
        self._recorder = await Recorder(renderer, self._engine, self.setup.sampling).__aenter__()
        self.log.info("started", renderer=type(renderer).__name__)

    @message
    async def open(self, seed: str) -> Access:
        return await self._recorder.open(seed)

    @message
    async def waited(self, key: str) -> float:
        return await self._recorder.waited(key)

    @message
    async def close(self, key: str) -> Capture:
        return await self._recorder.close(key)


@dataclass(frozen=True)
class RemoteRecorder:
    proxy: Handle

    async def open(self, seed: str) -> Access:
        return await self.proxy.ask("open", seed)

    async def waited(self, key: str) -> float:
        return await self.proxy.ask("waited", key)

    async def close(self, key: str) -> Capture:
        return await self.proxy.ask("close", key)
