"""Images through a chat template. It writes one placeholder for each, which then becomes the image's tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from proxy.chat import Refusal
from proxy.rendering.renderer import Prompt
from proxy.rendering.vocabulary import IMAGE, Vocabulary
from trees.errors import BadInput
from trees.messages import Message
from trees.records import Shown, Tokens, as_tokens
from trees.vision.lenses import Lens


class Placeholders:
    def __init__(self, vocabulary: Vocabulary, lens: Lens) -> None:
        self._vocabulary, self._lens = vocabulary, lens
        self._text = vocabulary.decode(as_tokens([lens.token]))
        if self._text not in vocabulary.controls:
            raise BadInput(f"model: its tokenizer has no special token for images at id {lens.token}")

    def expanded(self, ids: Tokens, messages: Sequence[Message], start: int = 0) -> Prompt:
        """`ids` were written for `messages`, and will stand at `start`. No message's text can spell a placeholder."""
        pictures = [picture for message in messages for picture in message.images]
        first, *rest = np.split(ids, np.flatnonzero(ids == self._lens.token))
        if len(rest) != len(pictures):
            raise Refusal("the model's chat template does not show every image of this conversation")
        parts, images, length = [first], [], start + len(first)
        for picture, after in zip(pictures, rest, strict=True):
            try:
                own = self._vocabulary.encode(self._lens.text(picture, self._text))
            except ValueError as error:
                raise Refusal(f"the model cannot take an image of {picture.width}x{picture.height}: {error}") from error
            images.append(Shown(picture, as_tokens(length + np.flatnonzero(own == self._lens.token))))
            parts += [own, after[1:]]
            length += len(own) + len(after) - 1
        return Prompt(np.concatenate(parts), images=tuple(images))


def in_parts(message: dict[str, Any]) -> dict[str, Any]:
    """As the templates of vision models take a message."""
    first, *rest = ({"type": "text", "text": text} for text in message["content"].split(IMAGE))
    parts = [first, *(part for text in rest for part in ({"type": "image"}, text))]
    return message | {"content": [part for part in parts if part.get("text") != ""] or [first]}
