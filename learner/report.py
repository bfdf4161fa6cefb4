"""What an update measured."""

from trees.wire import record


@record
class UpdateReport:
    """Each figure is None when the batch had nothing to compute, and the weights stayed as they were."""

    seconds: float = 0.0
    grad_norm: float | None = None
    sampler_gap: float | None = None  # mean |learner's - sampler's| log-probability
    capped: float | None = None  # the share of importance weights that were truncated
    clipped: float | None = None  # the share of terms at which the clip bound
    kl: float | None = None
    value_error: float | None = None  # the critic's mean squared error, before it learnt from this batch

    @property
    def moved(self) -> bool:
        return self.grad_norm is not None
