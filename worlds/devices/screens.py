"""What a device shows, and whether two devices show the same."""

from dataclasses import dataclass
from io import BytesIO
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from worlds.devices.actions import Size

SHADE = 16  # of 255: a pixel that moved by less has not changed
CHANGED = 0.01  # the share of pixels that may, for a clock or a caret
WORDS = ("class", "resource-id", "text", "content-desc", "bounds")
FLAGS = ("checked", "focused", "selected")


@dataclass(frozen=True)
class Screen:
    png: bytes
    structure: str  # an element a line; empty where the device could not tell
    size: Size

    @classmethod
    def read(cls, png: bytes, structure: str) -> "Screen":
        """Raises ValueError unless it is a whole PNG."""
        try:
            with Image.open(BytesIO(png), formats=["PNG"]) as image:
                image.verify()
                return cls(png, structure, image.size)
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError("the screenshot is not a whole PNG") from error

    def matches(self, other: "Screen") -> bool:
        if self.size != other.size or (self.structure and other.structure and self.structure != other.structure):
            return False
        ours, theirs = (np.asarray(Image.open(BytesIO(it.png)).convert("RGB"), np.int16) for it in (self, other))
        return bool((abs(ours - theirs).max(axis=-1) >= SHADE).mean() <= CHANGED)


def android_structure(dump: str) -> str:
    """From what `uiautomator dump` wrote. It often fails on a screen that moves."""
    try:
        root = ElementTree.fromstring(dump[dump.find("<hierarchy") : dump.rfind(">") + 1])
    except ElementTree.ParseError:
        return ""
    lines = (
        [*(node.get(word, "") for word in WORDS), *(flag for flag in FLAGS if node.get(flag) == "true")]
        for node in root.iter("node")
    )
    return "\n".join(" ".join(" ".join(line).split()) for line in lines)
