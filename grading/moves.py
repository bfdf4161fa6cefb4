"""A rollout as the steps that are judged: each reply that trains, with what came of it."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from trees.messages import Message
from trees.records import Call
from trees.wire import record


@record
class Move:
    call: int
    turn: int
    reply: Message
    results: tuple[Message, ...]  # of its tool calls, or of its command


def moves_of(calls: Sequence[Call], unseen: Mapping[int, Sequence[str]] | None = None) -> list[Move]:
    """Results are read from the next request. Where none followed, `unseen` has what a world answered."""
    kept = {i: call for i, call in enumerate(calls) if not call.dropped}
    children = {call.parent: call for call in reversed(kept.values())}
    moves = []
    for i, call in kept.items():
        if (child := children.get(i)) and child.turn == call.turn:
            results = [*takewhile(lambda message: message.role != "assistant", reversed(child.new_messages))][::-1]
        else:
            results = [Message("tool", text) for text in (unseen or {}).get(i, ())]
        moves.append(Move(i, call.turn, call.reply, tuple(results)))
    return moves
