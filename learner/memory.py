"""How large a pass may be, and when its activations are recomputed instead of kept."""

import psutil
import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from trees.forest import Forest
from trees.policy import Policy


def default_pack_tokens(device: torch.device) -> int:
    return 16384 if device.type == "cuda" else 2048


def head_chunk_size(policy: Policy) -> int:
    """Positions whose float32 logits take 1 GiB on a GPU, and 128 MiB on a CPU."""
    logits = 1 << (28 if policy.device.type == "cuda" else 25)
    return max(1, logits // policy.model.config.get_text_config().vocab_size)


def activations_fit(policy: Policy, forest: Forest, dtype: torch.dtype) -> bool:
    """A generous estimate of what the backward pass keeps, against half the memory that will be left."""
    config = policy.model.config.get_text_config()
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    keys = len(forest.tokens) + int(forest.depths[forest.starts].sum())  # each branch copies its path
    per_layer = len(forest.tokens) * (24 * config.hidden_size + 4 * inner) + keys * config.hidden_size
    weights = sum(parameter.nbytes for parameter in policy.model.parameters())
    return config.num_hidden_layers * per_layer * dtype.itemsize < (_free_bytes(policy.device) - 1.5 * weights) / 2


def set_recomputation(policy: Policy, on: bool) -> None:
    """`transformers` recomputes a layer that is in training mode. Its parts stay out of it: no dropout."""
    if on and not policy.model.is_activation_checkpointing:
        policy.model.activation_checkpointing_enable()
    for module in policy.model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.training = on


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return psutil.virtual_memory().available
