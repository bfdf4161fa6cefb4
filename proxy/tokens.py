"""Answer from the policy: render the conversation, sample, and read the reply."""

import json
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from pydantic_core import to_json

from proxy.chat import TEXT_ONLY, Chat, Overflow, Refusal, Reply
from proxy.engine import Engine, Sample, SampleRequest
from proxy.grammar import grammar_of
from proxy.rendering.renderer import Prompt, Renderer, Turn, new_tool_call
from proxy.responder import Answer, Sampling, Ticket
from trees.messages import Message
from trees.records import Tokens
from trees.shown import shared_length

CHARACTERS_A_TOKEN = 64  # more than any tokenizer reaches on real text
USUAL_CHARACTERS = 8  # a token. Text beyond that is counted piece by piece before it is rendered
PIECE = 1 << 16


@dataclass(frozen=True)
class TokenResponder:
    renderer: Renderer
    engine: Engine
    sampling: Sampling

    @property
    def sees(self) -> bool:
        return self.renderer.sees

    def respond(self, ticket: Ticket, chat: Chat, turns: Sequence[Turn]) -> Awaitable[Answer]:
        sampling, prompt, known = self.sampling, self._render(chat, turns), 0
        if turns:
            earlier, output = turns[-1].prompt(), turns[-1].output
            known = shared_length(np.concatenate([earlier.ids, output]), earlier.images, prompt.ids, prompt.images)
        if (room := sampling.context_length - len(prompt.ids)) < 1:
            raise Overflow(len(prompt.ids), sampling.context_length)
        request = SampleRequest(
            ticket.id,
            prompt.ids,
            min(room, sampling.max_new_tokens, chat.max_tokens or room),
            next(t for t in (sampling.temperature, chat.temperature, 1.0) if t is not None),
            ticket.seed,
            self.renderer.end_ids,
            chat.stop,
            grammar_of(chat),
            max(0, min(known, len(prompt.ids)) - 1),
            ticket.group,
            ticket.rollout,
            prompt.images,
        )
        return self._answer(request, prompt, chat)

    async def cancel(self, call_id: str) -> None:
        await self.engine.cancel(call_id)

    def count_tokens(self, chat: Chat) -> int:
        try:
            return len(self._render(chat, ()).ids)
        except Overflow as error:  # a harness counts to learn whether it must compact
            return error.tokens

    def _render(self, chat: Chat, turns: Sequence[Turn]) -> Prompt:
        if not self.sees and any(message.images for message in chat.messages):
            raise Refusal(TEXT_ONLY)
        # Tokenising a huge request would hold up every other rollout.
        characters = len(to_json(chat.tools)) + sum(map(_characters, chat.messages))
        limit = self.sampling.context_length
        if characters > USUAL_CHARACTERS * limit and (
            characters > CHARACTERS_A_TOKEN * limit or self._has_more_tokens(chat, limit + limit // 8)
        ):
            raise Overflow(characters // 4, limit)
        return self.renderer.render(chat.messages, chat.tools, turns)

    def _has_more_tokens(self, chat: Chat, limit: int) -> bool:
        """In what is said to the model, which every template keeps. It stops counting at the limit."""
        text = "".join(message.content for message in chat.messages if message.role != "assistant")
        counts = (len(self.renderer.vocabulary.encode(text[at : at + PIECE])) for at in range(0, len(text), PIECE))
        return any(total > limit for total in accumulate(counts))

    async def _answer(self, request: SampleRequest, prompt: Prompt, chat: Chat) -> Answer:
        sample = await self.engine.sample(request)
        _check(sample)
        ids, stop, vocabulary = sample.ids, None, self.renderer.vocabulary
        if sample.finish == "stop":  # tokenised again only to be parsed: the record keeps the sampled ids
            text = vocabulary.decode(ids)
            cut, stop = min(((text.find(stop), stop) for stop in chat.stop if stop in text), default=(None, None))
            ids = vocabulary.encode(text[:cut])
        message = sampled = self.renderer.parse(prompt.ids, ids, chat.tools)
        if request.grammar:
            message = self._read_json(ids[:-1] if sample.finish == "end" else ids, chat, sample.finish == "end")
        elif not chat.parallel_tool_calls:
            message = replace(sampled, tool_calls=sampled.tool_calls[:1])
        finish: Any = "tool_calls" if message.tool_calls and sample.finish != "length" else sample.finish
        reply = Reply(message, finish, len(prompt.ids), len(sample.ids), stop)
        return Answer(reply, prompt, sample, as_sampled=stop is None and message == sampled)

    def _read_json(self, ids: Tokens, chat: Chat, whole: bool) -> Message:
        text = self.renderer.vocabulary.decode(ids)
        if chat.must_call and whole:
            with suppress(ValueError):  # a grammar that proves too complex ends the reply where it stands
                return Message("assistant", tool_calls=(new_tool_call(**json.loads(text, strict=False)),))
        return Message("assistant", text)


def _characters(message: Message) -> int:
    count = len(message.content) + len(message.reasoning) + len(message.tool_call_id)
    for call in message.tool_calls:
        count += len(call.id) + len(call.name) + len(call.arguments)
    return count


def _check(sample: Sample) -> None:
    """A value that the engine did not give is never made up."""
    if not len(sample.ids) and sample.finish != "cancelled":
        raise ValueError("it returned no tokens")
    if not len(sample.ids) == len(sample.logprobs) == len(sample.versions) or not np.isfinite(sample.logprobs).all():
        raise ValueError("it did not return a log-probability and a version for each token")
