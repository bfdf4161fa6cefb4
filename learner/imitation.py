"""Supervised training, through the same packs and the same update as reinforcement learning."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

import numpy as np

from learner.memory import default_pack_tokens
from learner.update import Trainer
from trees.errors import BadInput
from trees.packing import pack_paths, paths_of
from trees.records import Rollout


def imitate(trainer: Trainer, rollouts: Iterable[Rollout], batch_size: int, learning_rate: float) -> float:
    """One epoch, in which every rollout has an advantage of 1. Returns the mean loss of a token."""
    remaining, losses = iter(rollouts), []
    budget = trainer.settings.pack_tokens or default_pack_tokens(trainer.policy.device)
    while batch := list(islice(remaining, batch_size)):
        paths = [path for rollout in batch for path in paths_of(rollout.calls, 1.0, 1 / len(batch))]
        # The teacher was certain, so the gap to it is the negative log-likelihood.
        packs = [replace(p, sampler_logprobs=np.zeros_like(p.weights)) for p in pack_paths(paths, budget)]
        losses.append(trainer.update(packs, learning_rate).sampler_gap)
    if not (measured := [loss for loss in losses if loss is not None]):
        raise BadInput("warm_start: no call of these rollouts fits in context_length")
    return float(np.mean(measured))
