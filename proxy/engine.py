"""What the proxy asks of any engine: tokens in, tokens out."""

from typing import Literal, Protocol

from trees.records import Allowed, Floats, Routes, Shown, Tokens
from trees.wire import record

Finish = Literal["end", "stop", "length", "cancelled"]  # an end token, a stop string, the limit, the caller


@record
class SampleRequest:
    id: str
    prompt: Tokens
    max_tokens: int
    temperature: float  # there is no top-k or top-p, so the learner can give the same probabilities
    seed: int
    end_ids: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()
    grammar: str | None = None  # in llguidance's Lark
    routes_from: int = 0  # the experts of the tokens before this are known already
    group: str = ""  # by these, requests that share a prefix find the same replica
    rollout: str = ""
    images: tuple[Shown, ...] = ()  # in the prompt


@record
class Sample:
    ids: Tokens
    logprobs: Floats
    versions: Tokens
    finish: Finish
    waited: float = 0.0  # seconds spent queued or paused, which do not count against the agent
    allowed: Allowed | None = None
    routes: Routes | None = None


class Engine(Protocol):
    async def sample(self, request: SampleRequest) -> Sample: ...

    async def cancel(self, request_id: str) -> None:
        """Make `sample` return what it has so far."""
