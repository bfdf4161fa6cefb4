"""The APIs that the proxy speaks. Each is one file, and one line in `proxy.server.DIALECTS`."""

import json
from collections.abc import Iterator
from typing import Any, Protocol, TypeVar

import orjson
from pydantic import BaseModel, Field, ValidationError

from proxy.chat import Chat, Overflow, Refusal, Reply

Json = dict[str, Any]
Body = TypeVar("Body", bound=BaseModel)


class Exchange(Protocol):
    """One request, and the forms that the answer to it can take. Streams are server-sent events."""

    chat: Chat
    stream: bool

    def __init__(self, body: bytes, sees: bool = True) -> None:
        """`sees` says whether the model takes images."""

    def response(self, reply: Reply) -> Json: ...

    def opening(self, reply: Reply | None) -> bytes:
        """The first event, which is sent before the reply if that is slow."""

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


class Format(BaseModel):
    type: str
    shape: Json | None = Field(None, alias="schema")


def dumps(data: Json) -> bytes:
    try:
        return orjson.dumps(data)
    except orjson.JSONEncodeError:  # a model wrote an integer beyond 64 bits, or half a surrogate pair
        return json.dumps(data).encode()


def event(data: Json, name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + dumps(data) + b"\n\n"


def openai_error(refusal: Refusal) -> Json:
    message, code = str(refusal), "invalid_api_key" if refusal.status == 401 else None
    if isinstance(refusal, Overflow):
        code = "context_length_exceeded"
        message = (
            f"This model's maximum context length is {refusal.limit} tokens. "
            f"However, your messages resulted in {refusal.tokens} tokens."
        )
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def schema_of(kind: str, schema: object) -> Json | None:
    """The JSON schema that a response format of this type asks for."""
    if kind == "json_schema" and isinstance(schema, dict):
        return schema
    if kind not in ("text", "json_object"):
        raise Refusal("response_format: its type must be text, json_object, or json_schema with a schema")
    return {"type": "object"} if kind == "json_object" else None
