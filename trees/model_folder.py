"""A model on disk, and the choices that the proxy, the engine and the learner must share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trees.shape import Shape

Precision = Literal["auto", "float32", "bfloat16"]

ORIGIN_FILE = "arborl.json"  # in a checkpoint: the `name` of the model that it was trained from


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    context_length: int
    precision: Precision = "auto"
    name: str = ""  # the hub name that it descends from, by which `renderers` knows its format
    shape: Shape | None = None  # a hosted model has none
    origin: str = ""  # where a node that lacks `path` gets it: a URL, or a hub name
    image_pixels: int | None = None  # a larger image is shrunk. None leaves it to the model's own limit
