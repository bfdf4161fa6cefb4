"""The calls of one rollout: each is rendered, sampled and recorded token for token."""

import asyncio
import random
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from proxy.chat import Chat, Overflow, Refusal, Reply
from proxy.engine import Engine, Sample, SampleRequest
from proxy.rendering.renderer import Prompt, Renderer, Turn
from trees.filters import UNDELIVERED
from trees.lineage import Lineage, Trace, digest
from trees.messages import Message
from trees.records import Call, as_tokens, common_length, messages_of, tokens_of
from trees.wire import record

MAX_CALLS = 2000  # in one rollout
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
CHARACTERS_A_TOKEN = 64  # more than any tokenizer reaches on real text


@record
class Sampling:
    temperature: float | None  # None leaves it to the client, which training never does
    max_new_tokens: int
    context_length: int


@record
class Capture:
    calls: tuple[Call, ...]
    fault: str  # empty, unless we failed the agent


@dataclass(eq=False)
class Pending:
    """A call under way. Its reply does not count as delivered until `Session.deliver`."""

    request: SampleRequest
    trace: Trace
    prompt: Prompt
    index: int = -1
    as_sampled: bool = False  # the client is given all that was sampled
    task: asyncio.Task[Reply | Refusal] = field(init=False)


class Session:
    def __init__(self, renderer: Renderer, engine: Engine, sampling: Sampling, seed: str | None = None) -> None:
        self.calls: list[Call] = []
        self._renderer, self._engine, self._sampling = renderer, engine, sampling
        self._seeds = random.Random(seed)
        self._lineage = Lineage()
        self._marks: dict[int, Any] = {}  # of the calls whose tokens can be continued from
        self._pending: set[Pending] = set()
        self._closed, self._fault = False, ""
        self._waited = self._waited_until = 0.0

    def start(self, chat: Chat) -> Pending:
        """Render a request and begin to sample its reply."""
        sampling = self._sampling
        self._admit(chat)
        trace = self._lineage.trace(chat.messages, chat.tools)
        messages = list(chat.messages)
        for position, index in trace.intact.items():  # the harness may have left the reasoning out
            if reasoning := self.calls[index].reply.reasoning:
                messages[position] = replace(messages[position], reasoning=reasoning)
        prompt = self._renderer.render(messages, chat.tools, self._turns(trace))
        if (room := sampling.context_length - len(prompt.ids)) < 1:
            raise Overflow(len(prompt.ids), sampling.context_length)
        request = SampleRequest(
            secrets.token_hex(8),
            prompt.ids,
            min(room, sampling.max_new_tokens, chat.max_tokens or room),
            next(t for t in (sampling.temperature, chat.temperature, 1.0) if t is not None),
            self._seeds.getrandbits(63),
            self._renderer.end_ids,
            chat.stop,
        )
        pending = Pending(request, trace, prompt)
        pending.task = asyncio.create_task(self._answer(pending, replace(chat, messages=messages)))
        self._pending.add(pending)
        pending.task.add_done_callback(lambda _: self._pending.discard(pending))
        return pending

    def deliver(self, pending: Pending) -> None:
        """The reply has been written to a live connection, so it can train and be echoed."""
        call = self.calls[pending.index] = replace(self.calls[pending.index], dropped=None)
        self._lineage.add(pending.index, pending.trace, call.reply)
        if pending.as_sampled:
            self._marks[pending.index] = pending.prompt.mark

    async def abandon(self, pending: Pending) -> None:
        """Stop sampling a reply that nobody will read."""
        while not pending.task.done():
            await self._engine.cancel(pending.request.id)
            await asyncio.wait([pending.task], timeout=0.5)  # the cancellation may overtake the request

    async def waited(self) -> float:
        """Seconds that the agent has spent queued or paused in the engine, once its calls under way have ended."""
        if self._pending:
            await asyncio.wait([pending.task for pending in self._pending])
        return self._waited

    async def close(self) -> Capture:
        self._closed = True
        await asyncio.gather(*map(self.abandon, self._pending))
        return Capture(tuple(self.calls), self._fault)

    def _admit(self, chat: Chat) -> None:
        if self._closed:
            raise Refusal("this rollout has finished", 401)
        if len(self.calls) + len(self._pending) >= MAX_CALLS:
            raise Refusal(f"a rollout may make {MAX_CALLS} calls")
        if len(chat.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in chat.stop):
            raise Refusal(f"stop: at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters")
        # Tokenising a huge request would hold up every other rollout.
        characters = sum(len(m.content) + sum(len(c.arguments) for c in m.tool_calls) for m in chat.messages)
        if characters > CHARACTERS_A_TOKEN * self._sampling.context_length:
            raise Overflow(characters // 4, self._sampling.context_length)

    def _turns(self, trace: Trace) -> Iterator[Turn]:
        for position, index in reversed(trace.intact.items()):
            if index in self._marks:
                call = self.calls[index]
                prompt = Prompt(tokens_of(self.calls, index)[: call.prompt_length], self._marks[index])
                yield Turn(position, prompt, call.output_ids)

    async def _answer(self, pending: Pending, chat: Chat) -> Reply | Refusal:
        started = time.monotonic()
        try:
            sample = await self._engine.sample(pending.request)
            _check(sample)
            reply, pending.as_sampled = self._read(pending.prompt, sample, chat)
        except Exception as error:  # whatever it was, the agent did not cause it
            self._fault = f"the engine failed: {error}"
            return Refusal("the model's engine failed", 503)
        until = started + sample.waited  # calls that wait side by side count once
        self._waited += max(0.0, until - max(started, self._waited_until))
        self._waited_until = max(self._waited_until, until)
        pending.index = len(self.calls)
        self.calls.append(self._record(pending, chat, sample, reply.message))
        return Refusal("this rollout has finished", 401) if sample.finish == "cancelled" else reply

    def _read(self, prompt: Prompt, sample: Sample, chat: Chat) -> tuple[Reply, bool]:
        ids, stop = sample.ids, None
        if sample.finish == "stop":  # tokenised again only to be parsed: the record keeps the sampled ids
            text = self._renderer.vocabulary.decode(ids)
            cut, stop = min(((text.find(stop), stop) for stop in chat.stop if stop in text), default=(None, None))
            ids = self._renderer.vocabulary.encode(text[:cut])
        sampled = self._renderer.parse(prompt.ids, ids, chat.tools)
        message = sampled if chat.parallel_tool_calls else replace(sampled, tool_calls=sampled.tool_calls[:1])
        finish: Any = "tool_calls" if message.tool_calls and sample.finish != "length" else sample.finish
        return Reply(message, finish, len(prompt.ids), len(sample.ids), stop), stop is None and message == sampled

    def _record(self, pending: Pending, chat: Chat, sample: Sample, reply: Message) -> Call:
        trace, ids = pending.trace, pending.prompt.ids
        base = len(self.calls) - 1 if trace.parent is None and self.calls else trace.parent
        shared_tokens = common_length(as_tokens([]) if base is None else tokens_of(self.calls, base), ids)
        shared_messages = _shared([] if base is None else messages_of(self.calls, base), chat.messages)
        names = sorted(tool["function"]["name"] for tool in chat.tools)
        return Call(
            base,
            shared_tokens,
            ids[shared_tokens:].copy(),
            shared_messages,
            tuple(chat.messages[shared_messages:]),
            sample.ids,
            sample.logprobs,
            sample.versions,
            reply,
            trace.parent,
            request=trace.digest,
            system=digest(chat.messages[0].content if chat.messages[0].role == "system" else ""),
            tools=digest(*names) if names else "",
            dropped=UNDELIVERED,
        )


def _shared(earlier: Sequence[Message], later: Sequence[Message]) -> int:
    pairs = zip(earlier, later, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(earlier), len(later)))


def _check(sample: Sample) -> None:
    """A value that the engine did not give is never made up."""
    if not len(sample.ids) and sample.finish != "cancelled":
        raise ValueError("it returned no tokens")
    if not len(sample.ids) == len(sample.logprobs) == len(sample.versions) or not np.isfinite(sample.logprobs).all():
        raise ValueError("it did not return a log-probability and a version for each token")
