"""Build a trainer's networks: from the starting model, or from a checkpoint."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from learner import memory
from learner.head import Logprobs, Values
from learner.network import Network
from learner.proof import prove_walk
from learner.settings import LearnerSettings
from learner.state import restore
from learner.update import Trainer
from trees.lora import add_adapters
from trees.model_folder import ModelFolder
from trees.policy import Policy, choose_device, choose_dtype
from trees.vision.tower import Tower


def build_trainer(
    load: Callable[[bool], Policy],
    settings: LearnerSettings,
    device: torch.device,
    dtype: torch.dtype,
    temperature: float = 1.0,
    critic: bool = False,
    imitating: bool = False,
) -> Trainer:
    """`load` gives a fresh copy of the model: with True the latest weights, and with False the starting ones."""

    towers: list[Tower] = []

    def network(latest: bool, trains: bool, values: bool = False) -> Network:
        policy = load(latest)
        for part in (policy.body, policy.head):
            part.requires_grad_(trains)
        if trains and settings.lora_rank:
            add_adapters(policy.model, policy.body, settings.lora_rank)
        if policy.tower:  # it is frozen, so one serves every network
            towers.append(policy.tower)
            policy.tower = towers[0]
            policy.tower.place(device, dtype)
        logprobs = Logprobs(policy.head, temperature, memory.head_chunk_size(policy, device))
        return Network(policy, Values(policy.head.in_features) if values else logprobs, device, dtype, settings)

    policy = network(latest=not settings.lora_rank, trains=True)
    reference = network(latest=False, trains=False) if settings.kl and not settings.lora_rank else None
    return Trainer(policy, settings, reference, network(False, True, values=True) if critic else None, imitating)


def load_trainer(
    model: ModelFolder, checkpoint: Path | None, settings: LearnerSettings, temperature: float, **kind: bool
) -> Trainer:
    def load(latest: bool) -> Policy:
        return Policy.load(replace(model, path=checkpoint) if latest and checkpoint else model, torch.device("cpu"))

    device = choose_device()
    trainer = build_trainer(load, settings, device, choose_dtype(model.precision, device), temperature, **kind)
    prove_walk(trainer.policy)
    if checkpoint:
        restore(trainer, checkpoint)
    return trainer
