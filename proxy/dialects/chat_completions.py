"""OpenAI's Chat Completions."""

import secrets
import time
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, Field

from proxy.chat import Chat, Refusal, Reply, choose_tools, function_tool
from proxy.dialects import Json, event, openai_error, read_body, schema_of
from proxy.dialects.images import Images
from trees.images import Picture
from trees.messages import Message, ToolCall

FINISH_REASONS = {"end": "stop", "stop": "stop", "tool_calls": "tool_calls", "length": "length"}


class ImageUrl(BaseModel):
    url: str


class Part(BaseModel):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None

    def read(self, role: str, images: Images) -> str | Picture | None:
        if self.type == "image_url":
            return images.read(role, self.image_url.url if isinstance(self.image_url, ImageUrl) else self.image_url)
        if self.type not in ("text", "refusal"):
            raise Refusal(f"messages: content of type {self.type} is not supported")
        return self.text or self.refusal


class FunctionCall(BaseModel):
    name: str
    arguments: str | None = None


class WireToolCall(BaseModel):
    id: str | None = None
    function: FunctionCall


class WireMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[WireToolCall] | None = None
    tool_call_id: str | None = None

    def message(self, images: Images | None = None) -> Message:
        role, given = "system" if self.role == "developer" else self.role, self.content
        parts = [part.read(role, images or Images()) for part in given] if isinstance(given, list) else [given]
        message = Message.of(role, parts, self.tool_call_id or "")
        if role != "assistant":
            return message
        calls = tuple(ToolCall(c.id or "", c.function.name, c.function.arguments or "") for c in self.tool_calls or ())
        return Message("assistant", message.content, self.reasoning_content or self.reasoning or "", calls)


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None


class WireTool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class Format(BaseModel):
    type: str
    json_schema: Json = {}


class Request(BaseModel):
    model: str | None = None
    messages: list[WireMessage] = Field(min_length=1)
    tools: list[WireTool] | None = None
    tool_choice: str | WireTool | None = None
    parallel_tool_calls: bool | None = None
    response_format: Format | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    n: int | None = None
    logprobs: bool | None = None
    functions: list[Json] | None = None


class ChatCompletions:
    def __init__(self, body: bytes, sees: bool = True) -> None:
        request, images = read_body(body, Request), Images(sees)
        unsupported = {
            "n other than 1": request.n not in (None, 1),
            "logprobs": request.logprobs,
            "functions, the older form of tools,": request.functions,
        }
        if asked := next((name for name, asked in unsupported.items() if asked), None):
            raise Refusal(f"{asked} is not supported")
        tools = [function_tool(**dict(tool.function)) for tool in request.tools or ()]
        choice, shape = request.tool_choice, request.response_format
        self.chat = Chat(
            [message.message(images) for message in request.messages],
            max_tokens=request.max_completion_tokens or request.max_tokens,
            temperature=request.temperature,
            stop=tuple(filter(None, [request.stop] if isinstance(request.stop, str) else request.stop or ())),
            parallel_tool_calls=request.parallel_tool_calls is not False,
            schema=schema_of(shape.type, shape.json_schema.get("schema")) if shape else None,
            **(
                choose_tools(tools, None, choice.function.name)
                if isinstance(choice, WireTool)
                else choose_tools(tools, choice)
            ),
        )
        self.stream = bool(request.stream)
        self._stream_usage = (request.stream_options or {}).get("include_usage")
        model = request.model or "policy"
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def response(self, reply: Reply) -> Json:
        choice = {"index": 0, "message": _message(reply), "finish_reason": FINISH_REASONS[reply.finish]}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    def opening(self, reply: Reply | None) -> bytes:
        return self._delta({"role": "assistant"})

    def keep_alive(self) -> bytes:
        return self._delta({})

    def events(self, reply: Reply) -> Iterator[bytes]:
        message = _message(reply)
        for field in ("reasoning_content", "content"):
            if message.get(field) is not None:
                yield self._delta({field: message[field]})
        for index, call in enumerate(message.get("tool_calls", ())):
            yield self._delta({"tool_calls": [{"index": index} | call]})
        yield self._delta({}, FINISH_REASONS[reply.finish])
        if self._stream_usage:
            yield self._chunk(choices=[], usage=_usage(reply))
        yield b"data: [DONE]\n\n"

    def error_event(self, refusal: Refusal) -> bytes:
        return event(self.error(refusal))

    @staticmethod
    def error(refusal: Refusal) -> Json:
        return openai_error(refusal)

    def _delta(self, delta: Json, finish_reason: str | None = None) -> bytes:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _chunk(self, **fields: object) -> bytes:
        return event(self._head | {"object": "chat.completion.chunk"} | fields)


def _message(reply: Reply) -> Json:
    message = reply.message.as_openai()
    return message | {"content": None} if reply.message.tool_calls and not message["content"] else message


def _usage(reply: Reply) -> Json:
    total = reply.prompt_tokens + reply.output_tokens
    return {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.output_tokens, "total_tokens": total}
