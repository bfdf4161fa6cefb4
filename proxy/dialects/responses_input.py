"""Reading a request to OpenAI's Responses. We keep no state, so it must hold its whole conversation."""

import json
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pydantic import BaseModel, Field

from proxy.chat import Chat, Refusal, Tool, choose_tools, function_tool
from proxy.dialects import Format, Json, schema_of
from proxy.dialects.images import Images
from trees.images import Picture
from trees.messages import Message, Role, ToolCall

ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
# A custom tool takes free text. The model is shown a function of one string.
FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Part(BaseModel):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None

    def read(self, role: str, images: Images) -> str | Picture:
        if self.type == "input_image":
            return images.read(role, self.image_url)
        if self.text is None and self.refusal is None and role != "tool":
            raise Refusal(f"input: content of type {self.type} is not supported")
        return _text([self])


class Item(BaseModel):
    type: str = "message"
    role: str = ""
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str = ""
    input: str = ""
    output: str | list[Part] | None = None


class WireTool(BaseModel):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    format: Json | None = None
    tools: "list[WireTool]" = []


class Text(BaseModel):
    format: Format | None = None


class Request(BaseModel):
    model: str | None = None
    instructions: str | None = None
    input: str | list[Item] = Field(min_length=1)
    tools: list[WireTool] | None = None
    tool_choice: str | WireTool | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    text: Text | None = None
    stream: bool | None = None
    previous_response_id: str | None = None
    conversation: str | Json | None = None
    background: bool | None = None

    def flat_tools(self) -> dict[str, tuple[str | None, WireTool]]:
        """By the name that the model sees: each tool's namespace, and the tool."""
        pairs = [(t.name, inner) for t in self.tools or () if t.type == "namespace" for inner in t.tools]
        tools = [*((None, tool) for tool in self.tools or () if tool.type != "namespace"), *pairs]
        if hosted := next((tool.type for _, tool in tools if tool.type not in ("function", "custom")), None):
            raise Refusal(f"tools: {hosted} is not supported")
        return {_flat_name(namespace, tool.name): (namespace, tool) for namespace, tool in tools}

    def chat(self, images: Images) -> Chat:
        for name in ("previous_response_id", "conversation", "background"):
            if getattr(self, name):
                raise Refusal(f"{name} is not supported: send the whole conversation as input")
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        tools = [_tool(name, tool) for name, (_, tool) in self.flat_tools().items()]
        choice, shape = self.tool_choice, self.text and self.text.format
        return Chat(
            [*([Message("system", self.instructions)] if self.instructions else []), *_messages(items, images)],
            max_tokens=self.max_output_tokens,
            temperature=self.temperature,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            schema=schema_of(shape.type, shape.shape) if shape else None,
            **(
                choose_tools(tools, choice.type, choice.name)
                if isinstance(choice, WireTool)
                else choose_tools(tools, choice)
            ),
        )


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _tool(name: str, tool: WireTool) -> Tool:
    if tool.type == "function":
        return function_tool(name, tool.description, tool.parameters)
    grammar = (tool.format or {}).get("definition")
    return function_tool(
        name, (tool.description or "") + (f"\nThe input follows this grammar:\n{grammar}" if grammar else ""), FREE_TEXT
    )


def _messages(items: list[Item], images: Images) -> Iterator[Message]:
    """One reply of ours comes back as several items: its reasoning, its text, then each of its calls."""
    reply = None
    for message in (_message(item, images) for item in items):
        if reply and message.role == "assistant" and not message.reasoning and not (message.content and reply.content):
            reply = replace(
                reply, content=reply.content + message.content, tool_calls=reply.tool_calls + message.tool_calls
            )
            continue
        yield from filter(None, [reply, message.role != "assistant" and message])
        reply = message if message.role == "assistant" else None
    yield from filter(None, [reply])


def _message(item: Item, images: Images) -> Message:
    def said(role: Role, content: str | list[Part] | None, call_id: str = "") -> Message:
        parts = [part.read(role, images) for part in content] if isinstance(content, list) else [content]
        return Message.of(role, parts, call_id)

    if item.type == "message" and item.role in ROLES:
        return said(ROLES[item.role], item.content)
    if item.type == "reasoning":
        reasoning = _text(item.content) or _text(item.summary)
        with suppress(ValueError):  # another server's is really encrypted
            reasoning = b64decode(item.encrypted_content or "", validate=True).decode() or reasoning
        return Message("assistant", reasoning=reasoning)
    if item.type in ("function_call", "custom_tool_call"):
        arguments = (
            item.arguments if item.type == "function_call" else json.dumps({"input": item.input}, ensure_ascii=False)
        )
        return Message(
            "assistant", tool_calls=(ToolCall(item.call_id, _flat_name(item.namespace, item.name), arguments),)
        )
    if item.type in ("function_call_output", "custom_tool_call_output"):
        return said("tool", item.output, item.call_id)
    raise Refusal(f"input: an item of type {item.type}{item.role and f' and role {item.role}'} is not supported")


def _text(content: str | list[Part] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = (part.refusal or (f"[{part.type} not shown]" if part.text is None else part.text) for part in content)
    return "\n".join(filter(None, texts))
