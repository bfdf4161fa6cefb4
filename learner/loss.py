"""The policy's loss, one term for each sampled token."""

import torch
from torch import Tensor


def importance_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """Truncated importance sampling, which corrects for stale weights and the engine's arithmetic."""
    return (old_logprobs - sampler_logprobs).exp().clamp(max=cap)


def surrogate(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """At a batch's first optimiser step the ratio is 1, and no clip binds."""
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The non-negative estimate q/p - log(q/p) - 1 of the divergence from the reference q."""
    log_ratio = reference_logprobs - logprobs
    return log_ratio.expm1() - log_ratio
