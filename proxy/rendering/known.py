"""Rendering for the model families that the `renderers` library knows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from renderers import ToolCallParseStatus, create_renderer

from proxy.chat import Refusal, Tool
from proxy.rendering.renderer import Prompt, Turn, new_tool_call, template_messages
from proxy.rendering.vocabulary import Vocabulary
from trees.messages import Message, are_arguments
from trees.records import Tokens, as_tokens


class KnownRenderer:
    sees = False

    def __init__(self, vocabulary: Vocabulary, name: str) -> None:
        self.vocabulary = vocabulary
        vocabulary.tokenizer.name_or_path = name
        self._family: Any = create_renderer(vocabulary.tokenizer)
        self.end_ids = tuple(self._family.get_stop_token_ids())
        try:
            self._family.render_ids([{"role": role, "content": "."} for role in ("system", "system", "user")])
            self._later_system = "system"
        except ValueError:  # as in Qwen3.5
            self._later_system = "user"

    def render(self, messages: Sequence[Message], tools: list[Tool], turns: Sequence[Turn] = ()) -> Prompt:
        offered = self.vocabulary.escape(tools) or None
        try:
            ids = self._continue(turns[-1], messages, offered) if turns else None
            return Prompt(as_tokens(self._whole(messages, offered)) if ids is None else ids)
        except (ValueError, TypeError, KeyError) as error:
            raise Refusal(f"the model's chat format cannot hold this conversation: {error}") from error

    def transcribe(self, messages: Sequence[Message], tools: list[Tool]) -> Tokens:
        plain, offered = self._plain(messages), self.vocabulary.escape(tools) or None
        return as_tokens(self._family.render_ids(plain, tools=offered))

    def parse(self, prompt: Tokens, output: Tokens, tools: list[Tool]) -> Message:
        parsed = self._family.parse_response(output.tolist(), tools=tools or None, prompt_ids=prompt.tolist())
        calls, text = [], [parsed.content]
        for call in parsed.tool_calls:
            well_formed = isinstance(call.name, str) and are_arguments(call.arguments)
            if tools and call.status == ToolCallParseStatus.OK and well_formed:
                calls.append(new_tool_call(call.name, call.arguments))
            else:
                text.append(call.raw)
        return Message("assistant", "\n".join(filter(None, text)), parsed.reasoning_content or "", tuple(calls))

    def _plain(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        plain = template_messages(messages, self.vocabulary)
        return plain[:1] + [one | {"role": self._later_system} if one["role"] == "system" else one for one in plain[1:]]

    def _whole(self, messages: Sequence[Message], tools: list[Tool] | None) -> list[int]:
        return self._family.render_ids(self._plain(messages), tools=tools, add_generation_prompt=True)

    def _continue(self, turn: Turn, messages: Sequence[Message], tools: list[Tool] | None) -> Tokens | None:
        """The library extends up to the next assistant message. What follows one is taken from a whole render."""
        stop = next(
            (i for i in range(turn.position + 1, len(messages)) if messages[i].role == "assistant"), len(messages)
        )
        new, prompt = self._plain(messages[turn.position : stop])[1:], turn.prompt().ids
        if (
            bridged := self._family.bridge_to_next_turn(prompt.tolist(), turn.output.tolist(), new, tools=tools)
        ) is None:
            return None
        rest = bridged.token_ids[len(prompt) :]  # a bridge begins with the prompt, by the library's contract
        if stop < len(messages):
            head, whole = self._whole(messages[:stop], tools), self._whole(messages, tools)
            if whole[: len(head)] != head:
                return None
            rest += whole[len(head) :]
        return np.concatenate([prompt, as_tokens(rest)])
