"""A tokenizer with which text stays text.

If a tool prints `<|im_end|>`, the model must see those characters and not the end of a turn. So
`escape` breaks such strings up with a noncharacter. The tokenizer looks for its control tokens
first, and only then drops the noncharacter and encodes what is left as ordinary text.
"""

import re
from itertools import pairwise
from typing import Any

import numpy as np
from cachetools import LRUCache, cachedmethod
from tokenizers import AddedToken, normalizers

from trees.records import Tokens, as_tokens

BREAK = "\ufdd0"
IMAGE = "\ufdd1"  # another noncharacter, which marks an image's place in a text until the template has it
REMEMBERED_TOKENS = 1 << 24
_MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._backend = backend = tokenizer.backend_tokenizer
        template = str(tokenizer.chat_template)
        controls = {
            token_id: token
            for token_id, token in backend.get_added_tokens_decoder().items()
            if len(token.content.strip()) > 1
            and (token.special or token.content in template or token.content in _MARKUP)
        }
        self.controls = {token.content: token_id for token_id, token in controls.items()}
        self._control = re.compile("|".join(map(re.escape, sorted(self.controls, key=len, reverse=True))) or "(?!)")
        self._cuts = {token.content for token in controls.values() if not token.lstrip and not token.single_word}
        self._stretches: LRUCache[Any, Tokens] = LRUCache(REMEMBERED_TOKENS, lambda ids: len(ids) + 64)
        for token in controls.values():
            if token.normalized:  # it would be looked for after the break has gone
                flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
                backend.add_tokens([AddedToken(token.content, normalized=False, **flags)])
        steps = [normalizers.Replace(BREAK, ""), *([backend.normalizer] if backend.normalizer else [])]
        backend.normalizer = normalizers.Sequence(steps)
        backend.no_truncation()
        backend.no_padding()

    def escape(self, value: Any) -> Any:
        """A string, or JSON data, in which nothing will be read as a control token."""
        if isinstance(value, str):
            text = value if value.isascii() else value.encode(errors="replace").decode().replace(IMAGE, "\ufffd")
            return self._control.sub(lambda match: BREAK.join(match[0]), text)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def first_control(self, text: str) -> str | None:
        match = self._control.search(text)
        return match[0] if match else None

    def encode(self, text: str) -> Tokens:
        """The tokenizer works on each stretch between control tokens by itself, so we can remember each.

        A harness's preamble is then tokenised once for all its rollouts, and a rewritten history only where it is new.
        """
        cuts = [0, *(match.start() for match in self._control.finditer(text) if match[0] in self._cuts), len(text)]
        return np.concatenate([self._encode_stretch(text[start:stop]) for start, stop in pairwise(cuts)])

    @cachedmethod(lambda self: self._stretches)
    def _encode_stretch(self, text: str) -> Tokens:
        return as_tokens(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def decode(self, ids: Tokens) -> str:
        return self._backend.decode(ids.tolist(), skip_special_tokens=False)
