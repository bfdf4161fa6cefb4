"""A request and its reply in the proxy's own terms, whichever dialect they travel in."""

from dataclasses import dataclass
from typing import Any, Literal

from trees.messages import Message

Tool = dict[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Tool]
    max_tokens: int | None = None
    temperature: float | None = None
    stop: tuple[str, ...] = ()
    parallel_tool_calls: bool = True


@dataclass(frozen=True)
class Reply:
    message: Message
    finish: Literal["end", "tool_calls", "stop", "length"]
    prompt_tokens: int
    output_tokens: int
    stop: str | None = None  # the stop string that ended it


class Refusal(Exception):
    """An error for the client, which its dialect puts into that API's own form."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class Overflow(Refusal):
    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"prompt is too long: {tokens} tokens > {limit} maximum")
        self.tokens, self.limit = tokens, limit
