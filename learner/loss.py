"""GRPO's loss, one term for each sampled token."""

import torch
from torch import Tensor


def importance_weights(logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """Truncated importance sampling, which corrects for stale weights and the engine's arithmetic."""
    return (logprobs.detach() - sampler_logprobs).exp().clamp(max=cap)


def surrogate(logprobs: Tensor, advantages: Tensor) -> Tensor:
    """The clipped surrogate at its only optimiser step, where the ratio is 1 and no clip can bind."""
    return -advantages * torch.exp(logprobs - logprobs.detach())


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The non-negative estimate q/p - log(q/p) - 1 of the divergence from the reference q."""
    log_ratio = reference_logprobs - logprobs
    return log_ratio.expm1() - log_ratio
