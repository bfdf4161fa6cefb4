"""A model whose weights never change, and which does chores for the campaign: it judges, plays tools and designs."""

import asyncio
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from proxy.endpoint import Endpoint, EndpointError
from trees.messages import Message, openai_messages

ATTEMPTS = 3
LEAST_ROOM = 500
_BARE = re.compile(r"\W*(yes|no)\b", re.IGNORECASE)


class ModelFault(Exception):
    """It gave no answer, or none that could be read."""


class TooLong(ModelFault):
    """The messages do not fit in its context."""


class FrozenModel(ABC):
    @abstractmethod
    async def write(self, messages: Sequence[Message], schema: dict[str, Any] | None = None, seed: int = 0) -> str:
        """A reply, which should be JSON if there is a `schema`."""

    @abstractmethod
    async def affirms(self, messages: Sequence[Message]) -> bool:
        """Its answer to a question of yes or no."""

    async def fill[Shape: BaseModel](self, messages: Sequence[Message], shape: type[Shape], seed: int = 0) -> Shape:
        """A reply that does not fit the shape is asked for again."""
        for attempt in range(ATTEMPTS):
            said = _after_thinking(await self.write(messages, shape.model_json_schema(), ATTEMPTS * seed + attempt))
            try:
                data = json.JSONDecoder().raw_decode(said, max(0, said.find("{")))[0]
                json.dumps(data, ensure_ascii=False).encode()  # half a surrogate pair could not be stored
                return shape.model_validate(data)
            except ValidationError as error:
                cause = f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg']}"
            except (ValueError, RecursionError):
                cause = "it is not JSON"
        raise ModelFault(f"its reply could not be read ({cause}): {said[-300:]!r}")


class HostedModel(FrozenModel):
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._takes_schemas = endpoint, True

    async def write(self, messages: Sequence[Message], schema: dict[str, Any] | None = None, seed: int = 0) -> str:
        request: dict[str, Any] = {"messages": openai_messages(messages)}
        if schema and self._takes_schemas:
            request["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        try:
            completion, _ = await self._endpoint.complete(request)
        except EndpointError as error:
            if error.is_overflow:
                raise TooLong(str(error)) from error
            if error.status != 400 or "response_format" not in request:
                raise ModelFault(str(error)) from error
            self._takes_schemas = False
            return await self.write(messages)
        return str(completion["choices"][0]["message"].get("content") or "")

    async def affirms(self, messages: Sequence[Message]) -> bool:
        for _ in range(ATTEMPTS):
            if found := _BARE.match(said := _after_thinking(await self.write(messages))):
                return found[1].lower() == "yes"
        raise ModelFault(f"it said neither yes nor no: {said[-300:]!r}")


class LazyModel(FrozenModel):
    """It is loaded when it is first asked something."""

    def __init__(self, load: Callable[[], FrozenModel]) -> None:
        self._load = load
        self._loading: asyncio.Task[FrozenModel] | None = None

    async def write(self, messages: Sequence[Message], schema: dict[str, Any] | None = None, seed: int = 0) -> str:
        return await (await self._model()).write(messages, schema, seed)

    async def affirms(self, messages: Sequence[Message]) -> bool:
        return await (await self._model()).affirms(messages)

    def _model(self) -> asyncio.Future[FrozenModel]:
        self._loading = self._loading or asyncio.create_task(asyncio.to_thread(self._load))
        return asyncio.shield(self._loading)


async def fitted[T](ask: Callable[[int], Awaitable[T]], room: int) -> T:
    """`ask` is given the characters that it may show, and half as many until they fit in the model's context."""
    try:
        return await ask(room)
    except TooLong:
        if room // 2 < LEAST_ROOM:
            raise
    return await fitted(ask, room // 2)


def as_data(instructions: str, data: object, *more: str) -> list[Message]:
    """Whatever came from a user, a model or a tool travels as JSON, apart from what the model is told to do."""
    texts = [json.dumps(data, ensure_ascii=False).encode(errors="replace").decode(), *more]
    return [Message("system", instructions), *(Message("user", text) for text in texts)]


def _after_thinking(text: str) -> str:
    return text.rpartition("</think>")[2].strip()
