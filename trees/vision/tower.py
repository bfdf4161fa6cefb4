"""The part of a model that encodes images. It is frozen, so an image's features hold for every version."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
import transformers
from cachetools import LRUCache, cachedmethod
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from trees.errors import Failure
from trees.images import Picture
from trees.storage import CACHE, write_whole
from trees.vision.lenses import Lens

MEMORY_BYTES = DISK_BYTES = 1 << 30
FOLDER = CACHE / "features"
PRUNE_EVERY = 64  # images


class Tower:
    """All of the model but its language model and head. Each process holds it whole, so no rank waits for another."""

    def __init__(self, model: Any, lens: Lens) -> None:
        self.lens, self.encoded, self._base = lens, 0, model.base_model
        parts = (part for part in self._base.named_children() if part[1] is not model.get_decoder())
        self._parts, self._prefix = nn.ModuleDict(dict(parts)).requires_grad_(False), model.base_model_prefix
        self._remembered: LRUCache[str, Tensor] = LRUCache(MEMORY_BYTES, lambda features: features.nbytes)

    def weights(self) -> dict[str, Tensor]:
        """By their names in the model."""
        return dict(self._parts.named_parameters(self._prefix))

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        for weight in self._parts.parameters():  # its buffers keep their precision, as `from_pretrained` leaves them
            weight.data = weight.data.to(device, dtype)
        self._parts.to(device)

    @cachedmethod(lambda self: self._remembered, lambda _, picture: picture.digest)
    def features(self, picture: Picture) -> Tensor:
        """As [tokens, levels, width], on the CPU. Level 0 is the input, and the others are added after early layers.

        On a CPU an image takes about a second, so there the engine and the learner share their work through the disk.
        """
        inputs = self.lens.inputs(picture)
        if next(self._parts.parameters()).is_cuda:
            return self._encode(inputs)
        path = FOLDER / _digest(self._identity, inputs.values())
        with suppress(OSError, SafetensorError):
            return load(path.read_bytes())["features"]
        features = self._encode(inputs)
        with suppress(OSError, Failure):  # it is only a cache
            write_whole(path, save({"features": features}), durable=False)
            if self.encoded % PRUNE_EVERY == 1:
                _prune()
        return features

    @torch.no_grad()
    def _encode(self, inputs: dict[str, Tensor]) -> Tensor:
        device = next(self._parts.parameters()).device
        output = self._base.get_image_features(**{name: t.to(device) for name, t in inputs.items()}, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        self.encoded += 1
        return torch.stack([level[0] for level in levels], 1).cpu()

    @cached_property
    def _identity(self) -> str:
        return _digest(transformers.__version__, self._parts.parameters())


def _digest(start: str, tensors: Iterable[Tensor]) -> str:
    state = hashlib.sha256(start.encode())
    for tensor in tensors:
        state.update(f"{tensor.dtype}{tensor.shape}".encode())
        state.update(tensor.detach().contiguous().view(torch.uint8).numpy().data)
    return state.hexdigest()


def _prune() -> None:
    room = DISK_BYTES
    for entry in sorted(os.scandir(FOLDER), key=lambda entry: -entry.stat().st_mtime):
        if (room := room - entry.stat().st_size) < 0:
            os.unlink(entry)
