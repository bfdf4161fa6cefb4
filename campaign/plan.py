"""A campaign with its tasks and harnesses read, and the rollouts that each update and evaluation gets.

The plan is a function of the settings alone, so a resumed run finds the same rollouts under the same ids.
"""

import os
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from campaign.file import CampaignFile
from campaign.harnesses import read_harnesses
from campaign.models import find_model
from campaign.settings import Campaign
from campaign.tasks import Task, read_reward, read_tasks
from proxy.session import Sampling
from sandboxes.harness import Harness
from trees.errors import BadInput
from trees.lineage import digest
from trees.model_folder import ModelFolder
from trees.records import Split
from trees.wire import pack, record

FIXED = ("algorithm", "seed", "tasks_per_step", "group_size", "max_staleness", "temperature", "eval_samples")


@record
class Assignment:
    id: str
    group: str
    split: Split
    step: int
    task: Task
    harness: Harness
    timeout: float
    seed: int


@dataclass
class Plan:
    settings: Campaign
    model: Path | str
    harnesses: list[Harness]
    tasks: list[Task]
    eval_tasks: list[Task]
    _epoch: tuple[int, list[Task]] = field(default=(-1, []), repr=False)

    def training(self, step: int) -> list[Assignment]:
        """Tasks are drawn without replacement, epoch by epoch, and each gets a harness at random."""
        settings, assignments = self.settings, []
        for group in range(settings.tasks_per_step):
            draw = (step - 1) * settings.tasks_per_step + group
            harness = random.Random(f"{settings.seed} harness {draw}").choice(self.harnesses)
            assignments += self._group("train", step, group, self._draw(draw), harness, settings.group_size)
        return assignments

    def evaluation(self, step: int) -> list[Assignment]:
        pairs = enumerate((task, harness) for task in self.eval_tasks for harness in self.harnesses)
        return [a for group, pair in pairs for a in self._group("eval", step, group, *pair, self.settings.eval_samples)]

    def evaluates(self, step: int) -> bool:
        every = self.settings.eval_every
        return bool(self.eval_tasks) and (step in (0, self.settings.steps) or bool(every and step % every == 0))

    def sampling(self, model: ModelFolder) -> Sampling:
        return Sampling(self.settings.temperature, self.settings.max_new_tokens, model.context_length)

    def identity(self) -> dict[str, Any]:
        """What cannot change within a run, since the rollouts already made would then mean something else."""
        settings = self.settings
        return {name: getattr(settings, name) for name in FIXED} | {
            "model": self.model
            if isinstance(self.model, str)
            else os.path.relpath(self.model, settings.run_dir.resolve()),
            "harnesses": [harness.name for harness in self.harnesses],
            "tasks": digest(*(task.id for task in self.tasks)),
            "eval_tasks": digest(*(task.id for task in self.eval_tasks)),
        }

    def evaluation_digest(self) -> str:
        """Of everything but the model that a score depends on."""
        limits = self.settings.model_dump(include={"max_new_tokens", "context_length", "dtype", "timeout"})
        return digest(pack([self.eval_tasks, self.harnesses, limits]).decode("latin-1"))

    def _draw(self, draw: int) -> Task:
        epoch, position = divmod(draw, len(self.tasks))
        if self._epoch[0] != epoch:
            self._epoch = (
                epoch,
                random.Random(f"{self.settings.seed} epoch {epoch}").sample(self.tasks, len(self.tasks)),
            )
        return self._epoch[1][position]

    def _group(self, split: Split, step: int, number: int, task: Task, harness: Harness, size: int) -> list[Assignment]:
        group, settings = f"{split}-{step}-{number}", self.settings
        return [
            Assignment(f"{group}-{i}", group, split, step, task, harness, settings.timeout, settings.seed)
            for i in range(size)
        ]


def read_plan(file: CampaignFile, purpose: str) -> Plan:
    """`purpose` is the command: train, eval or check."""
    settings = file.settings
    if purpose == "eval" and not settings.eval_tasks:
        raise file.error(("eval_tasks",), "this is required for an evaluation")
    if not settings.tasks and (purpose == "train" or not settings.eval_tasks):
        raise file.error(("tasks",), "this is required")
    if purpose == "train" and settings.temperature < 0.01:
        raise file.error(("temperature",), "training needs samples that differ, so at least 0.01")
    key = "reward"
    try:
        reward = read_reward(settings.reward, file.folder(key)) if settings.reward else None
        key = "model"
        model = find_model(settings.model, file.folder(key))
    except BadInput as error:
        raise file.error((key,), str(error)) from error
    tasks, eval_tasks = (read_tasks(path, reward) if path else [] for path in (settings.tasks, settings.eval_tasks))
    harnesses = read_harnesses(file)
    for i, harness in enumerate(harnesses):
        for task in tasks + eval_tasks if harness.files else ():
            if clash := task.files.keys() & harness.files.keys():
                raise file.error(("harnesses", i), f"its file {min(clash)} is also a file of the task {task.id}")
    return Plan(settings, model, harnesses, tasks, eval_tasks)
