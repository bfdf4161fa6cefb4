"""The routers of a mixture of experts: read their choices, or replay the sampler's.

Near a tie, the last bit of arithmetic picks the expert. Left alone, the learner would then train
another network than the one that sampled.
"""

import re
from functools import partial

import torch
from torch import Tensor, nn

Routed = tuple[Tensor, Tensor, Tensor]  # a router's logits, and the weights and numbers of the experts that it chose
SOFTMAX_ROUTERS = re.compile(r"(Qwen2Moe|Qwen3Moe|Qwen3VLMoeText|Qwen3Next|Qwen3_5Moe|Olmoe|Mixtral)TopKRouter")


class Routing:
    def __init__(self, model: nn.Module, layers: int) -> None:
        self.replay: Tensor | None = None  # [tokens, layers, experts], with -1 for the router's own choice
        self._chosen: dict[int, Tensor] = {}
        self._layers = layers
        routers = {name: m for name, m in model.named_modules() if SOFTMAX_ROUTERS.fullmatch(type(m).__name__)}
        for name, router in routers.items():
            router.register_forward_hook(partial(self._route, int(re.findall(r"\.(\d+)\.", name)[0])))
        self.routers = list(routers.values())

    def chosen(self) -> Tensor:
        """The routes of the latest pass. A dense layer's are 0."""
        none = torch.zeros_like(next(iter(self._chosen.values())))
        return torch.stack([self._chosen.get(layer, none) for layer in range(self._layers)], 1)

    def _route(self, layer: int, router: nn.Module, _: object, routed: Routed) -> Routed:
        logits, weights, experts = routed
        if self.replay is not None:
            experts = torch.where(self.replay[:, layer] < 0, experts, self.replay[:, layer])
            chances = logits.softmax(-1, dtype=torch.float32).gather(1, experts)
            total = chances.sum(-1, keepdim=True) if getattr(router, "norm_topk_prob", True) else 1
            weights = (chances / total).to(weights.dtype)
        self._chosen[layer] = experts
        return logits, weights, experts
