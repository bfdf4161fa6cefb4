"""How each family of models cuts an image up. The proxy, the engine and the learner all go by this."""

import math
from abc import ABC, abstractmethod
from typing import Any

import transformers

from trees.errors import BadInput
from trees.images import Picture
from trees.model_folder import ModelFolder


class Lens(ABC):
    processor_class: str  # PIL's, and never torchvision's, so that every process gets the same pixels
    has_grid_positions = False

    def __init__(self, model: ModelFolder, config: Any) -> None:
        self.config, self.token, self._most_pixels = config, config.image_token_id, model.image_pixels
        try:
            self.processor = getattr(transformers, self.processor_class).from_pretrained(model.path)
        except (OSError, ValueError) as error:
            raise BadInput(f"model: {model.path} has no image processor that loads: {error}") from error

    @abstractmethod
    def options(self, picture: Picture) -> dict[str, Any]:
        """For the model's image processor."""

    @abstractmethod
    def text(self, picture: Picture, placeholder: str) -> str:
        """What the chat template's one placeholder becomes. A `ValueError` if the model cannot take the image."""

    def grid(self, picture: Picture) -> tuple[int, int]:
        """The rows and columns of its tokens, for a model that `has_grid_positions`."""
        raise NotImplementedError

    def inputs(self, picture: Picture) -> dict[str, Any]:
        """For the model's `get_image_features`."""
        return dict(self.processor([picture.pixels()], return_tensors="pt", **self.options(picture)))


class Tiles(Lens):
    """SmolVLM and Idefics3: square tiles, and then the whole image as one more."""

    processor_class = "Idefics3ImageProcessorPil"

    def options(self, picture: Picture) -> dict[str, Any]:
        """Left alone, the processor would enlarge even a thumbnail to its full number of tiles."""
        tile, side = self.processor.max_image_size["longest_edge"], max(picture.width, picture.height)
        tiles, area = math.ceil(side / tile), picture.width * picture.height
        if self._most_pixels and area > self._most_pixels:
            tiles = max(1, int(side * math.sqrt(self._most_pixels / area) / tile))
        return {"size": {"longest_edge": min(tiles * tile, self.processor.size["longest_edge"])}}

    def text(self, picture: Picture, placeholder: str) -> str:
        tower, edge = self.config.vision_config, "<fake_token_around_image>"
        tile = placeholder * (tower.image_size // tower.patch_size // self.config.scale_factor) ** 2
        _, rows, columns = self.processor.get_number_of_image_patches(
            picture.height, picture.width, self.options(picture)
        )
        lines = ("".join(f"{edge}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns)) for r in range(rows))
        return "".join(f"{line}\n" for line in lines) + "\n" * bool(rows) + f"{edge}<global-img>{tile}{edge}"


class Grid(Lens):
    """Qwen3-VL: one grid of tokens, at about the image's own resolution."""

    processor_class = "Qwen2VLImageProcessorPil"
    has_grid_positions = True

    def options(self, picture: Picture) -> dict[str, Any]:
        own = self.processor.size
        most = min(own["longest_edge"], self._most_pixels or math.inf)
        return {"size": {"shortest_edge": min(own["shortest_edge"], most), "longest_edge": most}}

    def text(self, picture: Picture, placeholder: str) -> str:
        return placeholder * math.prod(self.grid(picture))

    def grid(self, picture: Picture) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side, size = self.processor.patch_size * self.processor.merge_size, self.options(picture)["size"]
        height, width = smart_resize(picture.height, picture.width, side, size["shortest_edge"], size["longest_edge"])
        return height // side, width // side


LENSES: dict[str, type[Lens]] = {"idefics3": Tiles, "qwen3_vl": Grid, "qwen3_vl_moe": Grid}  # by `model_type`


def load_lens(model: ModelFolder) -> Lens | None:
    """None for a model that reads only text."""
    config, _ = transformers.PreTrainedConfig.get_config_dict(model.path)
    lens = LENSES.get(config.get("model_type", ""))
    return lens(model, transformers.AutoConfig.from_pretrained(model.path)) if lens else None
