"""The `learner` section of a campaign file."""

from pydantic import Field

from trees.sections import Section


class LearnerSettings(Section):
    kl: float = Field(0.0, ge=0)  # beta, the weight of the KL divergence from the starting model
    importance_cap: float = Field(2.0, ge=1)
    max_grad_norm: float = Field(1.0, gt=0)
    weight_decay: float = Field(0.0, ge=0)
    pack_tokens: int | None = Field(None, ge=1)  # of one forward and backward pass; None suits the device
    checkpoint_minutes: float = Field(10.0, ge=0)
    keep_checkpoints: int = Field(2, ge=1)
