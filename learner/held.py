"""Attention for one pass of a walk: against its own keys and values, and those held by the passes above it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trees.attention import Attention

Slot = tuple[int, str]  # a layer, and its keys or its values


class Held:
    def __init__(self, make: Callable[[], Attention], above: Sequence[tuple["Held", int]], holds: bool) -> None:
        """`above` has each held pass, and how many of its tokens lie on this one's path."""
        self._make, self.above, self._holds = make, above, holds
        self.states: dict[Slot, Tensor] = {}
        self.grads: dict[Slot, Tensor] = {}  # summed in float32 over the passes below

    @cached_property
    def _attention(self) -> Attention:
        return self._make()

    def rest(self) -> None:
        """Let go of its masks, each as wide as the path, while the passes below it run."""
        vars(self).pop("_attention", None)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        if self._holds:  # a layer that is recomputed comes here twice
            self.states.setdefault((layer, "key"), key.detach())
            self.states.setdefault((layer, "value"), value.detach())
        if self._holds or self.above:
            key, value = _Join.apply(key, self, (layer, "key")), _Join.apply(value, self, (layer, "value"))
        return self._attention(layer, query, key, value, scale, window)


class _Join(torch.autograd.Function):
    """Forward, put the held states before our own. Backward, send theirs up, and add what was sent to us.

    So every pass runs backward from its loss alone, through each layer in the usual order, as FSDP needs.
    """

    @staticmethod
    def forward(ctx: Any, own: Tensor, held: Held, slot: Slot) -> Tensor:
        ctx.held, ctx.slot = held, slot
        return torch.cat([*(above.states[slot][:count] for above, count in held.above), own])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        held, slot = ctx.held, ctx.slot
        for above, count in held.above:
            if slot not in above.grads:
                above.grads[slot] = torch.zeros_like(above.states[slot], dtype=torch.float32)
            above.grads[slot][:count] += grad[:count]
            grad = grad[count:]
        held.states.pop(slot, None)
        return (grad + held.grads.pop(slot)).to(grad.dtype) if slot in held.grads else grad, None, None
