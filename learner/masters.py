"""Float32 master weights behind a network that computes in 16 bits: on one device, or sharded by FSDP2."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from learner import ranks
from trees.errors import Failure


class Masters:
    def __init__(self, network: nn.Module, device: torch.device, dtype: torch.dtype, weight_decay: float) -> None:
        """`network` is on the CPU as it was stored. It is moved a piece at a time, so no device holds it whole."""
        self._copies: list[tuple[Tensor, Tensor]] = []
        self.weights = (self._shard if ranks.count() > 1 else self._place)(network, device, dtype)
        self.trained = {name: weight for name, weight in self.weights.items() if weight.requires_grad}
        groups = [{"params": list(self.trained.values())}]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=weight_decay, fused=True)

    def step(self, learning_rate: float, max_norm: float) -> float:
        """Returns the gradient's norm, before clipping."""
        norm = float(ranks.whole(nn.utils.clip_grad_norm_(self.trained.values(), max_norm)))
        if not norm < torch.inf:
            raise Failure("the gradient is not finite, so the update was not applied")
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.refresh()
        return norm

    @torch.no_grad()
    def refresh(self) -> None:
        for copy, master in self._copies:
            copy.copy_(master)

    def _place(self, network: nn.Module, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        weights = dict[str, Tensor](network.named_parameters())
        for name, parameter in weights.items():
            copied = parameter.requires_grad and dtype != torch.float32
            if copied:
                weights[name] = parameter.detach().to(device, torch.float32).requires_grad_()
                self._copies.append((parameter, weights[name]))
            parameter.data = parameter.data.to(device, dtype)
            if copied:
                parameter.register_post_accumulate_grad_hook(partial(_hand_over, weights[name]))
        network.to(device)
        return weights

    def _shard(self, network: nn.Module, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        options: Any = {"mesh": init_device_mesh(device.type, (ranks.count(),)), "mp_policy": precision}
        for module in [*(m for m in network.modules() if isinstance(m, GradientCheckpointingLayer)), network]:
            for parameter in module.parameters():
                if not hasattr(parameter, "full_tensor"):
                    parameter.data = parameter.data.to(device, torch.float32 if parameter.requires_grad else dtype)
            fully_shard(module, **options)
        return dict(network.named_parameters())


def _hand_over(master: Tensor, parameter: Tensor) -> None:
    """The gradients of a batch's passes add up in float32."""
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
