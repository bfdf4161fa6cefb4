"""The three filters: side calls, dead retries, and rollouts that are mostly retries."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from trees.messages import Message
from trees.records import Call
from trees.wire import record

Train = Literal["main", "all"]

UNDELIVERED = "undelivered"
SIDE_CALL = "side_call"
DEAD_RETRY = "dead_retry"
TOO_MANY_RETRIES = "too_many_retries"
FAULT = "fault"

MAX_DEAD_LEAVES = 8


@record
class SideSign:
    """How a harness marks one kind of side call: by `text` in a header, or else in the first user message."""

    kind: Literal["subagent", "summary", "title"]
    header: str = ""
    text: str = ""

    def marks(self, headers: Mapping[str, str], messages: Sequence[Message]) -> bool:
        if self.header:
            return self.header in headers and self.text in headers[self.header]
        return self.text in next((message.content for message in messages if message.role == "user"), "")


def filter_calls(calls: Sequence[Call], train: Train) -> tuple[Call, ...]:
    """The same calls, with a reason on each that does not train."""
    if train == "all":
        return tuple(calls)
    main = main_line(calls)
    alive = _longest_paths(calls, main)
    return tuple(
        call if call.dropped or i in alive else replace(call, dropped=DEAD_RETRY if i in main else SIDE_CALL)
        for i, call in enumerate(calls)
    )


def drop_all(calls: Sequence[Call], reason: str) -> tuple[Call, ...]:
    return tuple(replace(call, dropped=call.dropped or reason) for call in calls)


def retried_too_often(calls: Sequence[Call], advantage: float) -> bool:
    """A rollout full of dead retries earns no credit. It keeps its blame, or retrying would dodge it."""
    parents = {call.parent for call in calls if call.dropped == DEAD_RETRY}
    dead_leaves = sum(call.dropped == DEAD_RETRY and i not in parents for i, call in enumerate(calls))
    return dead_leaves > MAX_DEAD_LEAVES and advantage >= 0


def main_line(calls: Sequence[Call]) -> set[int]:
    """The delivered calls of the agent itself, as against its sub-agents, summaries and titles."""
    delivered = {i: call for i, call in enumerate(calls) if call.dropped != UNDELIVERED and not call.side}
    if not delivered:
        return set()
    first = _first_main_call(delivered)
    parents = {call.parent for call in delivered.values()}
    main: set[int] = set()
    for i, call in delivered.items():
        if (call.system, call.tools) == (first.system, first.tools):
            main.add(i)
        elif call.parent is not None and call.parent in main:
            # The harness has changed its prompt or tools, or this is a summary of the conversation.
            # A summary has no tools, and is a dead end off a line whose prompt was constant.
            prompt_varies = not first.tools and calls[call.parent].system != first.system
            if call.tools or i in parents or prompt_varies:
                main.add(i)
    return main


def _first_main_call(calls: dict[int, Call]) -> Call:
    """The first call that offers tools. With no tools, the first of the prompt in use the longest."""
    with_tools = next((call for call in calls.values() if call.tools), None)
    if with_tools:
        return with_tools
    roots: dict[int, int] = {}
    for i, call in calls.items():
        roots[i] = i if call.parent is None else roots.get(call.parent, i)
    spans: dict[str, tuple[int, int]] = {}
    for i, root in roots.items():
        system = calls[root].system
        spans[system] = (spans.get(system, (i, i))[0], i)
    return calls[max(spans.values(), key=lambda span: span[1] - span[0])[0]]


def _longest_paths(calls: Sequence[Call], main: set[int]) -> set[int]:
    """In each segment, the path with the most calls, and the later one on a tie."""
    paths: dict[int, tuple[str, int]] = {}  # call -> its segment, and the number of calls up to it
    best: dict[str, tuple[int, int]] = {}
    for i in sorted(main):
        # A call with no parent starts a segment, which it shares with retries of the same request.
        parent = calls[i].parent
        segment, length = paths[parent] if parent is not None and parent in main else (calls[i].request, 0)
        paths[i] = (segment, length + 1)
        best[segment] = max(best.get(segment, (0, 0)), (length + 1, i))
    alive: set[int] = set()
    for _, leaf in best.values():
        at: int | None = leaf
        while at is not None and at in main:
            alive.add(at)
            at = calls[at].parent
    return alive
