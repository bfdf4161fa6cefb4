"""The EngineActor: one replica, embedded or in front of a vLLM server. It imports torch only as it starts."""

import asyncio
import json
import pickle
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from actors.base import Actor
from actors.messages import Sample, SampleRequest, message
from actors.weights import Arrays, from_arrays
from proxy.engine import Engine
from proxy.vllm.client import Vllm
from proxy.vllm.server import Server, flags_for
from trees.records import as_tokens

PROBE = "To list the files in a folder, open a terminal and"


class EngineActor(Actor):
    _engine: Engine
    _server: Server | None = None

    @message
    async def start_embedded(self, threads: int, lora_rank: int | None, base: bytes | None) -> int:
        """Each way of starting returns the size of the cache, in tokens."""
        import torch

        from proxy.embedded.engine import EmbeddedEngine

        torch.set_num_threads(threads)
        shared = pickle.loads(base) if base else None
        engine = EmbeddedEngine.load(self.setup.model, self.settings.engine.cache_tokens, lora_rank, shared)
        self._engine = self._embedded = engine
        self.log.info("started", cache_tokens=engine.sampler.cache.capacity, threads=threads)
        return engine.sampler.cache.capacity

    @message
    async def start_vllm(
        self, replica: int, tensor_parallel: int, lora_rank: int | None, routes: bool, nccl: bool
    ) -> int:
        from transformers import AutoTokenizer

        model, settings = self.setup.model, self.settings.engine
        server = None if settings.servers else Server(self.settings.run_dir / "logs" / f"vllm-{replica}.log")
        self._tokenizer: Any = AutoTokenizer.from_pretrained(model.path)
        url = server.url if server else str(settings.servers[replica])
        self._engine = self._vllm = Vllm(url, self._tokenizer, self.setup.secrets.engine_key, self.settings.patience)
        if server:
            await server.start(settings, model, flags_for(model, tensor_parallel, lora_rank, routes, nccl), self._vllm)
        cache_tokens, self._server = await self._vllm.cache_tokens(model.context_length), server
        # One that was running already may hold any weights.
        await (self._vllm.label(0) if server else self._vllm.load(0, model.path))
        self.log.info("started", url=url, cache_tokens=cache_tokens)
        return cache_tokens

    async def live(self) -> None:
        while not self._server:
            await asyncio.sleep(1)
        await self._server.watch()

    @message
    async def sample(self, request: SampleRequest) -> Sample:
        return await self._engine.sample(request)

    @message
    async def cancel(self, request_id: str) -> None:
        await self._engine.cancel(request_id)

    async def set_weights(self, version: int, weights: Arrays | None) -> None:
        await self._embedded.set_weights(version, from_arrays(weights) if weights else None)
        self.log.info("serving", version=version, computed_tokens=self._embedded.sampler.computed_tokens)

    @message
    async def load(self, version: int, folder: str | None) -> None:
        """With no folder, the weights are the same."""
        await (self._vllm.load(version, Path(folder)) if folder else self._vllm.label(version))
        self.log.info("serving", version=version)

    @message
    async def begin_change(self, version: int) -> None:
        """Between this and `end_change`, the learner sends weights and drives the server through `post`."""
        self._change = AsyncExitStack()
        await self._change.enter_async_context(self._vllm.changing(version))

    @message
    async def end_change(self) -> None:
        await self._change.aclose()
        self.log.info("serving", version=self._vllm.version)

    @message
    async def post(self, path: str, body: Any) -> str:
        return await self._vllm.call("POST", path, body)

    @message
    async def workers(self) -> int:
        return json.loads(await self._vllm.call("GET", "get_world_size"))["world_size"]

    @message
    async def probe(self, seed: int) -> tuple[SampleRequest, Sample]:
        """A short reply, for the learner to score."""
        request = SampleRequest(
            f"probe-{seed}", as_tokens(self._tokenizer.encode(PROBE)), 16, self.settings.temperature, seed
        )
        return request, await self._vllm.sample(request)
