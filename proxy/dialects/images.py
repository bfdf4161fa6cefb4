"""The images of one request. They must be in it: the proxy fetches no URLs."""

import re
from base64 import b64decode

from proxy.chat import TEXT_ONLY, Refusal
from trees.errors import BadInput
from trees.images import Picture

MAX_IMAGES, MAX_TOTAL_PIXELS = 256, 400_000_000
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


class Images:
    def __init__(self, seen: bool = True) -> None:
        """`seen` says whether the model takes images."""
        self._seen, self._count, self._pixels = seen, 0, 0

    def read(self, role: str, url: str | None) -> Picture | str:
        """Refusing what a tool returned would end the rollout, so a text model is told that it cannot see it."""
        if not self._seen:
            if role == "tool":
                return "[image not shown]"
            raise Refusal(TEXT_ONLY)
        if role not in ("user", "tool"):
            raise Refusal("an image must be in a user's message or a tool's result")
        if not url or not (head := _DATA_URL.match(url)):
            raise Refusal("an image must be sent in base64: no URL or file is fetched")
        try:
            picture = Picture.of(b64decode("".join(url[head.end() :].split()), validate=True))
        except ValueError as error:
            raise Refusal("an image is not valid base64") from error
        except BadInput as error:
            raise Refusal(str(error)) from error
        self._count, self._pixels = self._count + 1, self._pixels + picture.width * picture.height
        if self._count > MAX_IMAGES or self._pixels > MAX_TOTAL_PIXELS:
            raise Refusal(f"a request may have {MAX_IMAGES} images, of {MAX_TOTAL_PIXELS:,} pixels in all")
        return picture
