"""How actors talk. Every argument and result is a record, packed as msgpack; only weights are not.

    coordinator  -- Assignment ----------------->  SandboxActor    -- Episode, workspace -->
    SandboxActor -- open, waited, close -------->  ProxyActor      -- Access, Capture ----->
    ProxyActor   -- SampleRequest -------------->  EngineActor     -- Sample -------------->
    coordinator  -- Episode, workspace --------->  RewardActor     -- Score --------------->
    coordinator  -- Episode, Score ------------->  TreeAssembler   -- Summary ------------->
    coordinator  -- rollout ids, Recipe -------->  TreeAssembler   -- BatchCounts, Batch -->
    coordinator  -- Batch ---------------------->  Learner         -- UpdateReport -------->

A result that is passed on as its `ObjectRef` goes from actor to actor, and the coordinator never opens it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

# A process can unpack only the records that it has imported.
from campaign.plan import Assignment
from campaign.rollouts import Episode
from campaign.summaries import Summary
from grading.verifier import Score
from learner.batch import Batch, BatchCounts, Recipe
from learner.report import UpdateReport
from proxy.engine import Sample, SampleRequest
from proxy.recorder import Access
from proxy.session import Capture
from trees.errors import BadInput, Failure, Lost
from trees.wire import pack, unpack

__all__ = [
    "Access", "Assignment", "Batch", "BatchCounts", "Capture", "Episode", "Handle", "Lost", "Recipe", "Sample",
    "SampleRequest", "Score", "Summary", "UpdateReport", "message",
]  # fmt: skip


# These cannot simply be called again on an actor that Ray has restarted. Every other call can, and is.
NOT_AGAIN = {
    "run",
    "live",
    "start_embedded",
    "start_vllm",
    "set_weights",
    "load",
    "probe",
    "begin_change",
    "end_change",
    "post",
    "workers",
}


def message(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """An actor's method that takes and returns records. A tuple is returned as so many separate results."""

    @wraps(method)
    async def unpacking(self: object, *arguments: bytes) -> bytes | tuple[bytes, ...]:
        result = await method(self, *map(unpack, arguments))
        return tuple(map(pack, result)) if isinstance(result, tuple) else pack(result)

    return unpacking


@dataclass(frozen=True)
class Handle:
    name: str
    actor: Any
    patience: float

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels by name: Ray cannot promise to restart an actor that was given another's handle."""
        return _find, (self.name, self.patience)

    def send(self, method: str, *arguments: object, results: int = 1, about: str = "", raw: bool = False) -> Any:
        """Call without waiting. Returns an `ObjectRef` for each result. The dashboard shows what it is `about`.

        Ray keeps metrics for every distinct name for ever, so that must never be one rollout.
        """
        packed = (a if raw or isinstance(a, ray.ObjectRef) else pack(a) for a in arguments)
        options = {
            "name": f"{self.name}.{method} {about}".strip(),
            "max_task_retries": 0 if method in NOT_AGAIN else -1,
        }
        return getattr(self.actor, method).options(num_returns=results, **options).remote(*packed)

    async def ask(self, method: str, *arguments: object, about: str = "") -> Any:
        return unpack(await self.wait(method, self.send(method, *arguments, about=about)))

    async def wait(self, method: str, result: Awaitable[Any], extra_seconds: float = 0) -> Any:
        """Whatever goes wrong becomes a message that names the actor."""
        seconds = self.patience + extra_seconds
        try:
            return await asyncio.wait_for(result, seconds)
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, BadInput | Failure):
                raise cause from None
            if isinstance(cause, RayError):
                raise Lost(f"an actor behind {self.name}.{method} died") from error
            raise Failure(f"{self.name}.{method} failed: {type(cause).__name__}: {cause}") from error
        except TimeoutError:
            raise Failure(
                f"waited {seconds:g} s for {self.name}.{method}. If that is too little, raise `patience`"
            ) from None

    async def death(self) -> Lost:
        """Wait for it."""
        try:
            await self.send("live")
        except RayError as error:
            out_of_memory = "OOM" in str(error) or "low on memory" in str(error)
            return Lost(f"{self.name} died{', perhaps for lack of memory' * out_of_memory}")
        raise AssertionError("`live` never returns")


def _find(name: str, patience: float) -> Handle:
    return Handle(name, ray.get_actor(name), patience)
