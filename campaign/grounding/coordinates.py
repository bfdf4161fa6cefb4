"""What a model's coordinates count in."""

import math
import re
from typing import Literal

Size = tuple[int, int]
Convention = Literal["pixels", "resized", "1000", "999", "1"]

PATCH, MIN_PIXELS, MAX_PIXELS = 28, 100 * 28 * 28, 16384 * 28 * 28  # of models built on Qwen2.5-VL

# The first that is part of the model's name, read without case or punctuation.
FAMILIES: dict[str, Convention] = {
    "uivenus15": "1000",
    "guiowl15": "1000",
    "qwen3vl": "1000",
    "maiui": "1000",
    "kimi": "1000",
    "stepgui": "999",
    "gelabzero": "999",
    "qwen25vl": "resized",
    "uitars15": "resized",
    "guig2": "resized",
    "uivenus": "resized",
    "seed": "1000",  # last: it is also the name of UI-TARS's publisher
}


def plain_name(model: str) -> str:
    return re.sub(r"[^a-z0-9]", "", model.lower())


def convention_of(model: str) -> Convention | None:
    return next((convention for family, convention in FAMILIES.items() if family in plain_name(model)), None)


def frame_of(convention: Convention, size: Size, max_pixels: int = MAX_PIXELS) -> Size:
    """The coordinates of the screenshot's bottom right corner."""
    if convention == "resized":
        return _resized(size, max_pixels)
    return size if convention == "pixels" else (int(convention), int(convention))


def _resized(size: Size, max_pixels: int) -> Size:
    """Whole patches, within the bounds on the area."""
    width, height = (max(1, round(side / PATCH)) * PATCH for side in size)
    if width * height > max_pixels:
        shrink = math.sqrt(size[0] * size[1] / max_pixels)
        width, height = (max(1, math.floor(side / shrink / PATCH)) * PATCH for side in size)
    elif width * height < MIN_PIXELS:
        grow = math.sqrt(MIN_PIXELS / (size[0] * size[1]))
        width, height = (math.ceil(side * grow / PATCH) * PATCH for side in size)
    return width, height
