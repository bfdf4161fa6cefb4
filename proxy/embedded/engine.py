"""The sampler behind the `Engine` interface: it steps in a thread while requests come and go."""

import asyncio
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from proxy.embedded.sampler import Sampler
from proxy.engine import Sample, SampleRequest
from trees.lora import add_adapters
from trees.machine import total_memory
from trees.model_folder import ModelFolder
from trees.policy import Policy, choose_device, choose_dtype

CACHE_SHARE = 0.15  # of the device's memory, most of which the learner needs
MAX_CACHE_TOKENS = 1 << 21


class EmbeddedEngine:
    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        # One thread runs everything that touches the sampler, in order, so changes fall between steps.
        self._thread = ThreadPoolExecutor(1, "sampler", torch.set_num_threads, (torch.get_num_threads(),))
        self._pending: dict[str, asyncio.Future[Sample]] = {}
        self._stepping: asyncio.Task[None] | None = None

    @classmethod
    def load(
        cls,
        model: ModelFolder,
        cache_tokens: int | None = None,
        lora_rank: int | None = None,
        base: Mapping[str, Tensor] | None = None,
    ) -> "EmbeddedEngine":
        """Under LoRA, `base` is the learner's own frozen weights, which are then used where they lie."""
        device = choose_device()
        dtype = choose_dtype(model.precision, device)
        policy = Policy.load(model, torch.device("cpu") if base else device, dtype)
        if lora_rank:
            add_adapters(policy.model, policy.body, lora_rank)
            for name, parameter in policy.model.named_parameters():
                parameter.data = base[name] if base and name in base else parameter.data.to(dtype)
            policy.model.to(device)
        memory = torch.cuda.mem_get_info()[1] if device.type == "cuda" else total_memory()
        affordable = min(int(CACHE_SHARE * memory) // policy.shape.cache_bytes(dtype.itemsize), MAX_CACHE_TOKENS)
        tokenizer: Any = AutoTokenizer.from_pretrained(model.path)
        return cls(Sampler(policy, max(cache_tokens or affordable, model.context_length), tokenizer))

    async def sample(self, request: SampleRequest) -> Sample:
        future = self._pending[request.id] = asyncio.get_running_loop().create_future()
        try:
            await self._run(self.sampler.add, request, time.monotonic())
            if self._stepping is None or self._stepping.done():
                self._stepping = asyncio.create_task(self._step_while_busy())
            return await future
        finally:
            del self._pending[request.id]

    async def cancel(self, request_id: str) -> None:
        if sample := await self._run(self.sampler.cancel, request_id):
            self._deliver({request_id: sample})

    async def set_weights(self, version: int, weights: Mapping[str, Tensor] | None) -> None:
        await self._run(self.sampler.load, version, weights)

    async def _step_while_busy(self) -> None:
        while self.sampler.running or self.sampler.waiting:
            try:
                self._deliver(await self._run(self.sampler.step))
            except Exception as error:  # the step's callers get the fault, and the engine goes on
                self._deliver(dict.fromkeys(await self._run(self.sampler.abandon), error))

    def _deliver(self, results: Mapping[str, Sample | Exception]) -> None:
        for request_id, result in results.items():
            if (future := self._pending.get(request_id)) and not future.done():
                future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)

    async def _run[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
