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
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

# A process can unpack only the records that it has imported.
from campaign.episodes import Episode
from campaign.plan import Assignment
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
    retries: bool  # whether Ray makes a call again if its answer is lost. It may have run by then

    @property
    def once(self) -> "Handle":
        """For a call that must not run twice, or that means nothing to a restarted actor. It raises `Lost` instead."""
        return replace(self, retries=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels by name: Ray cannot promise to restart an actor that was given another's handle."""
        return _find, (self.name, self.patience, self.retries)

    def send(self, method: str, *arguments: object, results: int = 1, raw: bool = False) -> Any:
        """Call without waiting. Returns an `ObjectRef` for each result.

        Ray keeps metrics for every distinct name of a task for ever, so none names a rollout or an update.
        """
        packed = (a if raw or isinstance(a, ray.ObjectRef) else pack(a) for a in arguments)
        options = {"name": f"{self.name}.{method}", "max_task_retries": -1 if self.retries else 0}
        return getattr(self.actor, method).options(num_returns=results, **options).remote(*packed)

    async def ask(self, method: str, *arguments: object) -> Any:
        return unpack(await self.wait(method, self.send(method, *arguments)))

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
            await self.once.send("live")
        except RayError as error:
            out_of_memory = "OOM" in str(error) or "low on memory" in str(error)
            return Lost(f"{self.name} died{', perhaps for lack of memory' * out_of_memory}")
        raise AssertionError("`live` never returns")


def _find(name: str, patience: float, retries: bool) -> Handle:
    return Handle(name, ray.get_actor(name), patience, retries)
