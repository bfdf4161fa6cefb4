"""The one inner form of a conversation, whichever API it arrived by."""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, Literal

from trees.images import Picture
from trees.wire import record

Role = Literal["system", "user", "assistant", "tool"]
MAX_LEVELS = 100  # of a call's arguments, so that a request can hold them


def are_arguments(value: object) -> bool:
    layer = [value]
    for _ in range(MAX_LEVELS):
        lists = (one.values() if isinstance(one, dict) else one for one in layer if isinstance(one, dict | list))
        if not (layer := [inner for items in lists for inner in items]):
            return isinstance(value, dict)
    return False


@record
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text as it was sent, which need not be valid

    def parsed_arguments(self) -> dict[str, Any] | None:
        """The arguments as an object, or None if they are not one."""
        try:
            parsed = json.loads(self.arguments or "{}")
        except (ValueError, RecursionError):
            return None
        return parsed if are_arguments(parsed) else None


@record
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    images: tuple[Picture, ...] = ()
    image_offsets: tuple[int, ...] = ()  # where in `content` each stands. With none, they all come before it

    @classmethod
    def of(cls, role: Role, parts: Iterable[str | Picture | None], tool_call_id: str = "") -> "Message":
        """Each text starts a new line of `content`."""
        texts, images, offsets, length = list[str](), [], [], 0
        for part in filter(None, parts):
            if isinstance(part, str):
                length += len(part) + bool(texts)
                texts.append(part)
            else:
                images.append(part)
                offsets.append(length)
        return cls(role, "\n".join(texts), "", (), tool_call_id, tuple(images), tuple(offsets) if any(offsets) else ())

    def parts(self) -> list[str | Picture]:
        """Its texts and images, in order."""
        parts, start = list[str | Picture](), 0
        for image, offset in zip(self.images, self.image_offsets or [0] * len(self.images), strict=True):
            parts += [self.content[start:offset], image]
            start = offset + (offset > 0 and self.content.startswith("\n", offset))
        return [part for part in (*parts, self.content[start:]) if part]

    def as_openai(self) -> dict[str, Any]:
        content = [_openai_part(part) for part in self.parts()] if self.images else self.content
        message: dict[str, Any] = {"role": self.role, "content": content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_call_id:
            message["tool_call_id"] = self.tool_call_id
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
                for c in self.tool_calls
            ]
        return message


def openai_messages(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """For a request. Chat Completions takes no image in a tool's result, so those follow in a user's message."""
    result: list[Message] = []
    for from_tools, run in groupby(messages, lambda message: message.role == "tool"):
        images = list[Picture]()
        for message in run:
            if from_tools and message.images:
                images += message.images
                texts = (part if isinstance(part, str) else "[image below]" for part in message.parts())
                message = Message.of("tool", texts, message.tool_call_id)
            result.append(message)
        result += [Message("user", images=tuple(images))] if images else []
    return [message.as_openai() for message in result]


def _openai_part(part: str | Picture) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": part.as_url()}}


def shared_messages(earlier: Sequence[Message], later: Sequence[Message]) -> int:
    """The length of the longest prefix that two conversations share."""
    pairs = zip(earlier, later, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(earlier), len(later)))
