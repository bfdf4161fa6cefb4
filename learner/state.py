"""A trainer to and from disk. A checkpoint is a `transformers` folder with the optimiser beside it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from learner.settings import LearnerSettings
from learner.update import Trainer
from trees.model_folder import ORIGIN_FILE, ModelFolder
from trees.policy import Policy, choose_device, choose_dtype

OPTIMIZER_FILE = "optimizer.pt"


def load_trainer(
    model: ModelFolder, checkpoint: Path | None, settings: LearnerSettings, temperature: float, imitating: bool = False
) -> Trainer:
    device = choose_device()
    dtype = choose_dtype(model.precision, device)
    policy = Policy.load(replace(model, path=checkpoint or model.path), device, torch.float32)
    # The reference is float32 too: it then rounds as the policy does, and the KL starts at exactly 0.
    reference = Policy.load(model, device, torch.float32) if settings.kl else None
    trainer = Trainer(policy, settings, temperature, dtype, reference, imitating)
    if checkpoint:
        moments = torch.load(checkpoint / OPTIMIZER_FILE, map_location="cpu", weights_only=True)
        trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": moments})
    return trainer


def save_trainer(trainer: Trainer, model: ModelFolder, folder: Path, optimizer: bool = True) -> None:
    trainer.policy.model.save_pretrained(folder)
    tokenizer: Any = AutoTokenizer.from_pretrained(model.path)
    tokenizer.save_pretrained(folder)
    if optimizer:
        torch.save(trainer.optimizer.state_dict()["state"], folder / OPTIMIZER_FILE)
    (folder / ORIGIN_FILE).write_text(json.dumps({"name": model.name}))
