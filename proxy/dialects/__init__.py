"""The APIs that the proxy speaks. Each is one file, and one line in `proxy.server.DIALECTS`."""

from collections.abc import Iterator
from typing import Any, Protocol, TypeVar

import orjson
from pydantic import BaseModel, ValidationError

from proxy.chat import Chat, Refusal, Reply

Json = dict[str, Any]
Body = TypeVar("Body", bound=BaseModel)


class Exchange(Protocol):
    """One request, and the forms that the answer to it can take. Streams are server-sent events."""

    chat: Chat
    stream: bool

    def __init__(self, body: bytes) -> None: ...

    def response(self, reply: Reply) -> Json: ...

    def opening(self) -> bytes: ...

    def keep_alive(self) -> bytes: ...

    def events(self, reply: Reply) -> Iterator[bytes]: ...

    def error_event(self, refusal: Refusal) -> bytes: ...

    @staticmethod
    def error(refusal: Refusal) -> Json: ...


def read_body(body: bytes, model: type[Body]) -> Body:
    try:
        return model.model_validate(orjson.loads(body))
    except orjson.JSONDecodeError as error:
        raise Refusal(f"the request is not valid JSON: {error}") from error
    except ValidationError as error:
        deepest = max(error.errors(), key=lambda problem: len(problem["loc"]))
        raise Refusal(f"{'.'.join(map(str, deepest['loc'])) or 'the request'}: {deepest['msg']}") from error


def event(data: Json, name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + orjson.dumps(data) + b"\n\n"
