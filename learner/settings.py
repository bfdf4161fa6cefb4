"""The `learner` section of a campaign file."""

import math
from typing import Annotated, Literal

from pydantic import Field

from trees.sections import AnyCase, Section


class LearnerSettings(Section):
    kl: float = Field(0.0, ge=0)  # beta, the weight of the KL divergence from the starting model
    importance_cap: float = Field(2.0, ge=1)
    clip_low: float = Field(0.2, gt=0, le=1)
    clip_high: float = Field(0.28, gt=0)
    minibatches: int = Field(1, ge=1)  # optimiser steps in each epoch over a batch
    epochs: int = Field(1, ge=1)
    max_grad_norm: float = Field(1.0, gt=0)
    max_sampler_gap: float = Field(0.5, gt=0)
    weight_decay: float = Field(0.0, ge=0)
    schedule: Annotated[Literal["constant", "linear", "cosine"], AnyCase] = "constant"
    warmup_steps: int = Field(0, ge=0)
    lora_rank: int | None = Field(None, ge=1, le=512)

    gamma: float = Field(1.0, gt=0, le=1)
    gae_lambda: float = Field(1.0, ge=0, le=1)
    critic_rate: float = Field(5.0, gt=0)  # the critic's learning rate, as a multiple of the policy's
    critic_warmup: int = Field(10, ge=0)  # updates in which only the critic learns

    gpus: int | None = Field(None, ge=1)
    cpu_ranks: int = Field(1, ge=1, le=64)  # with no GPU, the processes that the model is sharded over
    pass_tokens: int | None = Field(None, ge=1)  # None, for these two, follows the memory at hand
    recompute: bool | None = None
    checkpoint_minutes: float = Field(10.0, ge=0)
    keep_checkpoints: int = Field(2, ge=1)

    def rate_factor(self, step: int, steps: int) -> float:
        """The share of the learning rate that an update gets. It would reach 0 just after the last."""
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / (steps - self.warmup_steps)
        return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self.schedule]
