"""Which earlier replies a request echoes: the graph that decides what trains."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from cachetools import LRUCache

from trees.messages import Message, ToolCall, shared_messages

_CD = re.compile(r"^cd \S+ && ")  # Claude Code takes this off a command when it is already there


def digest(*parts: str) -> str:
    state = hashlib.sha256()
    for part in parts:
        state.update(f"{len(part)}:{part}".encode(errors="surrogatepass"))
    return state.hexdigest()[:32]


Step = tuple[str, int | None, bool]  # the digest so far, the parent so far, and whether this is an intact echo


@dataclass(frozen=True)
class Trace:
    """Where a request stands among the earlier calls of its rollout."""

    digest: str  # of the tools and every message
    parent: int | None  # the latest reply that it echoes, however the history around it has changed
    intact: dict[int, int]  # message position -> call, for echoes whose whole history is unchanged
    echoes: dict[int, int]  # call -> the position of its echo, intact or not


class Lineage:
    """The replies delivered in one rollout, indexed by every way that an echo can be known."""

    def __init__(self) -> None:
        self._by_history: dict[tuple[str, str], list[tuple[int, str]]] = {}  # by request and gist, with the reasoning
        self._by_tool_call: dict[str, int] = {}
        self._by_content: dict[str, int] = {}
        self._by_request: dict[str, int] = {}  # for a reply that was edited, and has no id
        # The latest request of each conversation, by its first message, and where each of its prefixes stood.
        self._latest: LRUCache[Message, tuple[Sequence[Message], Any, list[Step]]] = LRUCache(8)

    def add(self, call: int, request: str, reply: Message) -> None:
        """`request` is the digest from its trace."""
        gist = _gist(reply)
        self._by_history.setdefault((request, gist), []).append((call, _tidy(reply.reasoning)))
        self._by_tool_call |= {tool_call.id: call for tool_call in reply.tool_calls}
        self._by_content[gist] = self._by_request[request] = call

    def trace(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> Trace:
        earlier, earlier_tools, steps = self._latest.get(messages[0], ((), None, []))
        if tools == earlier_tools:
            steps = steps[: shared_messages(earlier, messages) + 1]
        else:
            steps = [(digest(json.dumps(tools, sort_keys=True)), None, False)]
        for message in messages[len(steps) - 1 :]:
            steps.append(self._step(*steps[-1][:2], message))
        self._latest[messages[0]] = messages, tools, steps
        intact = {position: call for position, (_, call, echo) in enumerate(steps[1:]) if echo and call is not None}
        parents = enumerate(pairwise(parent for _, parent, _ in steps))
        echoes = {call: position for position, (before, call) in parents if call is not None and call != before}
        return Trace(*steps[-1][:2], intact, echoes)

    def _step(self, history: str, parent: int | None, message: Message) -> Step:
        if message.role != "assistant":
            images = (*(image.digest for image in message.images), *map(str, message.image_offsets))
            return digest(history, message.role, message.content, *images), parent, False
        gist, reasoning = _gist(message), _tidy(message.reasoning)
        named = next((self._by_tool_call[c.id] for c in message.tool_calls if c.id in self._by_tool_call), None)
        # Harnesses often leave the reasoning out. Other reasoning in its place is an edit.
        if same := [call for call, own in self._by_history.get((history, gist), ()) if reasoning in ("", own)]:
            parent = named if named in same else same[-1]
            return digest(history, "echo", str(parent)), parent, True
        parent = self._by_content.get(gist, self._by_request.get(history, parent)) if named is None else named
        return digest(history, message.role, gist, message.reasoning), parent, False


def _gist(message: Message) -> str:
    """A reply less what harnesses tidy: outer and trailing space, key order, JSON spacing, defaults."""
    return digest(_tidy(message.content), *(_call_gist(call) for call in message.tool_calls))


def _call_gist(call: ToolCall) -> str:
    arguments = call.parsed_arguments()
    if arguments is None:
        return digest(call.name, call.arguments)
    given = {
        key: _trim_lines(_CD.sub("", value)) if isinstance(value, str) else value
        for key, value in arguments.items()
        if value is not None and value is not False
    }
    return digest(call.name, json.dumps(given, sort_keys=True))


def _tidy(text: str) -> str:
    return _trim_lines(text).strip()


def _trim_lines(text: str) -> str:
    return "\n".join(line.rstrip() for line in text.split("\n"))
