"""A rollout as the steps that are judged: each reply that trains, with what came of it."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

from trees.messages import Message
from trees.records import Call, tools_of
from trees.wire import record


@record
class Move:
    call: int
    turn: int
    reply: Message
    results: tuple[Message, ...]  # of its tool calls, or of its command
    real: tuple[str, ...]  # of the tools that it called, those that exist


def moves_of(calls: Sequence[Call], unseen: Mapping[int, Sequence[Message]] | None = None) -> list[Move]:
    """Results are read from the next request. Where none followed, `unseen` has what a world answered."""
    kept = {i: call for i, call in enumerate(calls) if not call.dropped}
    children = {call.parent: call for call in reversed(kept.values())}
    moves, offered = [], dict[str, set[str]]()
    for i, call in kept.items():
        if (child := children.get(i)) and child.turn == call.turn:
            results = [*takewhile(lambda message: message.role != "assistant", reversed(child.new_messages))][::-1]
        else:
            results = [*(unseen or {}).get(i, ())]
        if call.tools not in offered:
            offered[call.tools] = {tool["function"]["name"] for tool in tools_of(calls, i)}
        real = tuple(one.name for one in call.reply.tool_calls if one.name in offered[call.tools])
        moves.append(Move(i, call.turn, call.reply, tuple(results), real))
    return moves


def is_named(called: str, tool: str) -> bool:
    """Harnesses put the server's name before that of an MCP tool."""
    return called.endswith(tool) and bool(re.fullmatch(r"([\w-]+__|tools_)?", called.removesuffix(tool)))
