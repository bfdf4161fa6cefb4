"""A frozen model on an embedded engine of its own. Questions about one transcript compute it once."""

import math
from collections.abc import Sequence
from secrets import token_hex
from typing import Any

from grading.models import FrozenModel, ModelFault, TooLong
from proxy.chat import Chat, Overflow
from proxy.engine import Engine, SampleRequest
from proxy.rendering.renderer import Renderer
from proxy.responder import Sampling, Ticket
from proxy.tokens import TokenResponder
from trees.messages import Message

MAX_NEW_TOKENS = 2048
TEMPERATURE = 0.3
SPARE = 16  # tokens, for a reply


class LocalModel(FrozenModel):
    def __init__(self, renderer: Renderer, engine: Engine, context_length: int) -> None:
        self._renderer, self._engine, self._context = renderer, engine, context_length
        self._responder = TokenResponder(renderer, engine, Sampling(TEMPERATURE, MAX_NEW_TOKENS, context_length))
        self._yes, self._no = (int(renderer.vocabulary.encode(word)[0]) for word in ("Yes", "No"))

    async def write(self, messages: Sequence[Message], schema: dict[str, Any] | None = None, seed: int = 0) -> str:
        try:
            answer = await self._responder.respond(Ticket(token_hex(8), seed), Chat([*messages], [], schema=schema), ())
        except Overflow as error:
            raise TooLong(str(error)) from error
        except Exception as error:
            raise ModelFault(f"its engine failed: {error}") from error
        return answer.reply.message.content

    async def affirms(self, messages: Sequence[Message]) -> bool:
        return await self.chance_of_yes(messages) > 0.5

    async def chance_of_yes(self, messages: Sequence[Message]) -> float:
        """One token is drawn from Yes and No alone. Whichever comes, its probability gives that of both."""
        prompt = self._renderer.render(messages, []).ids
        if len(prompt) + SPARE > self._context:
            raise TooLong(f"{len(prompt)} tokens do not fit in its context of {self._context}")
        grammar = f"start: <[{self._yes}]> | <[{self._no}]>"
        try:
            sample = await self._engine.sample(
                SampleRequest(token_hex(8), prompt, 1, 1.0, 0, self._renderer.end_ids, grammar=grammar)
            )
        except Exception as error:
            raise ModelFault(f"its engine failed: {error}") from error
        if not math.isfinite(chance := math.exp(sample.logprobs[0])):
            raise ModelFault("its engine gave no probability")
        return chance if sample.ids[0] == self._yes else 1 - chance
