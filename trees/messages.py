"""The one inner form of a conversation, whichever API it arrived by."""

import json
from collections.abc import Sequence
from typing import Any, Literal

from trees.wire import record

Role = Literal["system", "user", "assistant", "tool"]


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
        return parsed if isinstance(parsed, dict) else None


@record
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""

    def as_openai(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": self.role, "content": self.content}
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


def shared_messages(earlier: Sequence[Message], later: Sequence[Message]) -> int:
    """The length of the longest prefix that two conversations share."""
    pairs = zip(earlier, later, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(earlier), len(later)))
