"""Anthropic's Messages."""

import json
import secrets
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, Field

from proxy.chat import Chat, Refusal, Reply, choose_tools, function_tool
from proxy.dialects import Format, Json, event, read_body, schema_of
from proxy.dialects.images import Images
from trees.images import Picture
from trees.messages import Message, Role, ToolCall

STOP_REASONS = {"end": "end_turn", "stop": "stop_sequence", "tool_calls": "tool_use", "length": "max_tokens"}
ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 413: "request_too_large"}
BILLING = "x-anthropic-billing-header"  # a system block of Claude Code's that differs at every call


class Block(BaseModel):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: "str | list[Block] | None" = None
    source: Json | str | None = None

    def read(self, role: str, images: Images) -> str | Picture:
        if self.type == "image":
            source = self.source if isinstance(self.source, dict) else {}
            return images.read(role, f"data:;base64,{source.get('data')}" if source.get("type") == "base64" else None)
        return self.text if self.type == "text" else f"[{self.type} not shown]"


class WireMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]

    def messages(self, images: Images) -> Iterator[Message]:
        """Tool results, which travel in a user's message, become messages of their own."""
        blocks = [Block(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        known = ("text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result")
        if other := next((block.type for block in blocks if block.type not in known), None):
            raise Refusal(f"messages: content of type {other} is not supported")
        results = [block for block in blocks if block.type == "tool_result"]
        yield from (_message("tool", block.content, images, block.tool_use_id) for block in results)
        own = _message(self.role, [block for block in blocks if block.type in ("text", "image")], images)
        if self.role == "assistant":
            calls = (
                ToolCall(b.id, b.name, json.dumps(b.input, ensure_ascii=False)) for b in blocks if b.type == "tool_use"
            )
            yield Message("assistant", own.content, "".join(block.thinking for block in blocks), tuple(calls))
        elif own.content or own.images or not results:
            yield own


class WireTool(BaseModel):
    type: str | None = None
    name: str
    description: str | None = None
    input_schema: Json | None = None


class ToolChoice(BaseModel):
    type: str = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputConfig(BaseModel):
    format: Format | None = None


class Request(BaseModel):
    model: str | None = None
    system: str | list[Block] | None = None
    messages: list[WireMessage] = Field(min_length=1)
    tools: list[WireTool] | None = None
    tool_choice: ToolChoice | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    stop_sequences: list[str] | None = None
    stream: bool | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None


class Messages:
    def __init__(self, body: bytes, sees: bool = True) -> None:
        request, images = read_body(body, Request), Images(sees)
        if hosted := next((tool.type for tool in request.tools or () if tool.type not in (None, "custom")), None):
            raise Refusal(f"tools: {hosted} is not supported")
        given = request.system
        kept = [block for block in given if not block.text.startswith(BILLING)] if isinstance(given, list) else given
        system = _message("system", kept, images)
        tools = [function_tool(tool.name, tool.description, tool.input_schema) for tool in request.tools or ()]
        choice = request.tool_choice or ToolChoice()
        shape = request.output_format or (request.output_config or OutputConfig()).format
        self.chat = Chat(
            [
                *([system] if system.content else []),
                *(m for wire in request.messages for m in wire.messages(images)),
            ],
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            stop=tuple(filter(None, request.stop_sequences or ())),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            schema=schema_of(shape.type, shape.shape) if shape else None,
            **choose_tools(tools, "required" if choice.type == "any" else choice.type, choice.name),
        )
        self.stream = bool(request.stream)
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": request.model or "policy",
        }

    def response(self, reply: Reply) -> Json:
        return self._head | {"content": _blocks(reply.message), "usage": _usage(reply)} | _ending(reply)

    def opening(self, reply: Reply | None) -> bytes:
        """If the reply is not there yet, the true count of input tokens comes with the last event."""
        usage = {"input_tokens": reply.prompt_tokens if reply else 0, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return _event("message_start", message=self._head | empty)

    def keep_alive(self) -> bytes:
        return _event("ping")

    def events(self, reply: Reply) -> Iterator[bytes]:
        start: Json
        for index, block in enumerate(_blocks(reply.message)):
            if block["type"] == "tool_use":
                start = block | {"input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"], ensure_ascii=False)}]
            else:
                fields = [name for name in block if name != "type"]
                start, deltas = block | dict.fromkeys(fields, ""), [{"type": f"{f}_delta", f: block[f]} for f in fields]
            yield _event("content_block_start", index=index, content_block=start)
            yield from (_event("content_block_delta", index=index, delta=delta) for delta in deltas)
            yield _event("content_block_stop", index=index)
        yield _event("message_delta", delta=_ending(reply), usage=_usage(reply))
        yield _event("message_stop")

    def error_event(self, refusal: Refusal) -> bytes:
        return event(self.error(refusal), "error")

    @staticmethod
    def error(refusal: Refusal) -> Json:
        return {
            "type": "error",
            "error": {"type": ERROR_TYPES.get(refusal.status, "api_error"), "message": str(refusal)},
        }


def _message(role: Role, content: str | list[Block] | None, images: Images, tool_call_id: str = "") -> Message:
    parts = [block.read(role, images) for block in content] if isinstance(content, list) else [content]
    return Message.of(role, parts, tool_call_id)


def _blocks(message: Message) -> list[Json]:
    blocks: list[Json] = []
    if message.reasoning:  # harnesses drop thinking that has no signature
        blocks.append({"type": "thinking", "thinking": message.reasoning, "signature": secrets.token_hex(16)})
    if message.content or not message.tool_calls:
        blocks.append({"type": "text", "text": message.content})
    calls = ((call, call.parsed_arguments() or {}) for call in message.tool_calls)
    return blocks + [{"type": "tool_use", "id": call.id, "name": call.name, "input": given} for call, given in calls]


def _ending(reply: Reply) -> Json:
    return {"stop_reason": STOP_REASONS[reply.finish], "stop_sequence": reply.stop}


def _usage(reply: Reply) -> Json:
    return {"input_tokens": reply.prompt_tokens, "output_tokens": reply.output_tokens}


def _event(name: str, **fields: object) -> bytes:
    return event({"type": name} | fields, name)
