"""A rollout as the steps that are judged: each reply that trains, with what came of it."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from trees.messages import Message
from trees.records import Call, tools_of
from trees.wire import record


@record
class Move:
    call: int
    turn: int
    reply: Message
    results: tuple[Message, ...]  # of its tool calls, or of its command
    worked: tuple[tuple[str, Any], ...]  # the name and arguments of each tool call that gave no error


def moves_of(calls: Sequence[Call]) -> list[Move]:
    """Results are read from the next request."""
    kept = {i: call for i, call in enumerate(calls) if not call.dropped}
    children = {call.parent: call for call in reversed(kept.values())}
    moves, offered = [], dict[str, set[str]]()
    for i, call in kept.items():
        following = child.new_messages if (child := children.get(i)) and child.turn == call.turn else ()
        results = tuple(takewhile(lambda message: message.role != "assistant", reversed(following)))[::-1]
        if call.tools not in offered:
            offered[call.tools] = {tool["function"]["name"] for tool in tools_of(calls, i)}
        fine = {result.tool_call_id for result in results if not is_error(result.content)}
        # Claude Code runs MCP tools that it has only named, and not offered.
        real = (one for one in call.reply.tool_calls if one.name in offered[call.tools] or one.name.startswith("mcp__"))
        worked = tuple((one.name, one.parsed_arguments()) for one in real if one.id in fine)
        moves.append(Move(i, call.turn, call.reply, results, worked))
    return moves


def is_error(result: str) -> bool:
    """A harness may put words of its own before a tool's. The second sign is Codex's, for a tool that it lacks."""
    return "Error:" in result[:200] or result.startswith("unsupported call")


def is_named(called: str, tool: str) -> bool:
    """Harnesses put the server's name before that of an MCP tool."""
    return called.endswith(tool) and bool(re.fullmatch(r"([\w-]+__|tools_)?", called.removesuffix(tool)))
