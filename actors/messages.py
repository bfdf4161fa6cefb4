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
from trees.errors import BadInput, Failure
from trees.wire import pack, unpack

__all__ = [
    "Access", "Assignment", "Batch", "BatchCounts", "Capture", "Episode", "Handle", "Recipe", "Sample",
    "SampleRequest", "Score", "Summary", "UpdateReport", "death", "message",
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

    def send(self, method: str, *arguments: object, results: int = 1) -> Any:
        """Call without waiting. Returns an `ObjectRef` for each result."""
        packed = (a if isinstance(a, ray.ObjectRef) else pack(a) for a in arguments)
        return getattr(self.actor, method).options(num_returns=results).remote(*packed)

    async def ask(self, method: str, *arguments: object, extra_seconds: float = 0) -> Any:
        return unpack(await self.wait(method, self.send(method, *arguments), extra_seconds))

    async def wait(self, method: str, result: Awaitable[Any], extra_seconds: float = 0) -> Any:
        """Whatever goes wrong becomes a message that names the actor."""
        seconds = self.patience + extra_seconds
        try:
            return await asyncio.wait_for(result, seconds)
        except RayTaskError as error:
            if isinstance(error.cause, BadInput | Failure):
                raise error.cause from None
            raise Failure(f"{self.name}.{method} failed: {type(error.cause).__name__}: {error.cause}") from error
        except RayError as error:
            raise death(f"an actor behind {self.name}.{method}", error) from error
        except TimeoutError:
            raise Failure(
                f"waited {seconds:g} s for {self.name}.{method}. If that is too little, raise `patience`"
            ) from None


def death(name: str, error: RayError) -> Failure:
    return Failure(f"{name} died. The same command resumes the run. Ray says: {' '.join(str(error).split())[:600]}")
