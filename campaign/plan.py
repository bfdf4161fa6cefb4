"""A campaign with its tasks and harnesses read, and the rollouts that each update and evaluation gets.

The plan is a function of the settings alone, so a resumed run finds the same rollouts under the same ids.
"""

import os
import random
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from campaign.file import CampaignFile
from campaign.fit import check_fit
from campaign.harnesses import read_harnesses, read_servers
from campaign.labelling.changes import changed
from campaign.models import find_model
from campaign.settings import Campaign
from campaign.skills.bank import Bank, read_bank
from campaign.tasks.find import Stems, read_tasks
from campaign.tasks.fitting import fitted
from campaign.tasks.native import read_reward
from campaign.tasks.task import Task
from sandboxes.harness import Harness, Program, installs_of
from sandboxes.installs import Install
from trees.lineage import digest
from trees.records import Split
from trees.storage import is_remote
from trees.wire import pack, record
from worlds.rigger import RigSettings
from worlds.stack import Wrapper, chained, dump, load

Purpose = Literal["train", "eval", "rig", "check"]  # the command that a plan is read for
DEFAULT_TIMEOUT = 900.0
FIXED = ("algorithm", "seed", "tasks_per_step", "group_size", "max_staleness", "temperature", "eval_samples")
FURTHER, UNSCORED = ("turns", "system", "world"), ("wrappers", "actions", "kind")  # fields of a task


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
    servers: dict[str, Program] = field(default_factory=dict)
    others: dict[str, Task] = field(default_factory=dict)  # that the task's chains lead to
    checklist_weight: float = 0.5
    anchors: str = ""  # how GiGPO is to know its steps' states
    judges_steps: bool = False

    def world_seed(self, task: Task) -> int:
        """Siblings meet the same world, and so does every evaluation."""
        if task.world and task.world.seed is not None:
            return task.world.seed
        return random.Random(f"{self.seed} {task.id} {self.group * (self.split != 'eval')}").getrandbits(31)


@dataclass
class Plan:
    settings: Campaign
    model: Path | str
    harnesses: list[Harness]
    tasks: list[Task]
    eval_tasks: list[Task]
    servers: dict[str, Program] = field(default_factory=dict)
    warm_tasks: list[Task] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # why, for each unsupported task
    purpose: Purpose = "train"
    skills: Bank | None = None
    _epoch: tuple[int, list[Task]] = field(default=(-1, []), repr=False)

    @property
    def trains(self) -> bool:
        return self.purpose == "train"

    def training(self, step: int) -> list[Assignment]:
        """Tasks are drawn without replacement, epoch by epoch, and each gets a harness at random, by weight."""
        count, size = self.settings.tasks_per_step, self.settings.group_size
        draws = enumerate(range((step - 1) * count, step * count))
        return [a for i, draw in draws for a in self.group("train", step, i, self.draw(draw), self.harness(draw), size)]

    def harness(self, draw: object) -> Harness:
        weights = [harness.weight for harness in self.harnesses]
        return random.Random(f"{self.settings.seed} harness {draw}").choices(self.harnesses, weights)[0]

    @cached_property
    def by_id(self) -> dict[str, Task]:
        return {task.id: task for task in self.tasks}

    def evaluation(self, step: int) -> list[Assignment]:
        pairs = enumerate((task, harness) for task in self.eval_tasks for harness in self.harnesses)
        return [a for group, pair in pairs for a in self.group("eval", step, group, *pair, self.settings.eval_samples)]

    def evaluates(self, step: int) -> bool:
        every = self.settings.eval_every
        return bool(self.eval_tasks) and (step in (0, self.settings.steps) or bool(every and step % every == 0))

    def group(
        self, split: Split, step: int, number: int, task: Task, harness: Harness, size: int, variant: str = ""
    ) -> list[Assignment]:
        """An evaluation has the task with no wrappers, and scores it by its own verifier if it has one."""
        settings, group, shaped = self.settings, f"{split}-{step}-{number}", split != "eval"
        task = self.skills.brief(task) if self.skills else task
        stack, by_steps = self.stack(task, variant) * shaped, split == "train" and settings.algorithm == "gigpo"
        first = Assignment(
            *("", group, split, step, replace(task, wrappers=dump(stack)), harness, self.timeout(task), settings.seed),
            servers=self.servers,
            others={name: self.by_id[name] for name in chained(stack)},
            checklist_weight=settings.checklist.weight * shaped,
            anchors=settings.gigpo.anchors * by_steps,
            judges_steps=settings.gigpo.process_reward and by_steps,
        )
        return [replace(first, id=f"{group}-{i}") for i in range(size)]

    def stack(self, task: Task, variant: str) -> list[Wrapper]:
        return [*load(task.wrappers), *load(variant), *self.settings.wrappers]

    def timeout(self, task: Task) -> float:
        return self.settings.timeout or task.timeout or DEFAULT_TIMEOUT

    def all_tasks(self) -> list[Task]:
        return self.tasks + self.eval_tasks + self.warm_tasks

    def needs_images(self) -> bool:
        return any(harness.image for harness in self.harnesses) or any(task.place.image for task in self.all_tasks())

    def installs(self) -> list[Install]:
        of_servers = [server.install for server in self.servers.values() if server.install]
        return [install for harness in self.harnesses for install in installs_of(harness)] + of_servers

    def identity(self) -> dict[str, Any]:
        """What cannot change within a run, since the rollouts already made would then mean something else."""
        settings = self.settings
        return {name: getattr(settings, name) for name in FIXED} | {
            "model": str(self.model)
            if isinstance(self.model, str) or is_remote(self.model) or is_remote(settings.run_dir)
            else os.path.relpath(self.model, settings.run_dir.resolve()),
            "harnesses": [harness.name for harness in self.harnesses],
            "harness weights": [harness.weight for harness in self.harnesses],
            "learner.lora_rank": settings.learner.lora_rank,
            "rig, checklist.easy_first or checklist.tune_every": settings.adapts,
            "image_pixels": settings.image_pixels,
            "warm_start": bool(settings.warm_start),
            "tasks": digest(*(task.id for task in self.tasks)),
            "eval_tasks": digest(*(task.id for task in self.eval_tasks)),
        }

    def evaluation_digest(self) -> str:
        """Of everything but the model that a score depends on."""
        limits = self.settings.model_dump(include={"max_new_tokens", "context_length", "dtype", "timeout"})
        limits |= {"skills": self.skills.digest} if self.skills else {}
        judge = self.settings.judge and self.settings.judge.model
        # Run folders hold this, so a task that uses none of the further fields must come to the same as ever.
        tasks = [
            {b"record": "Task"} | {k: v for k, v in vars(task).items() if k not in UNSCORED and (v or k not in FURTHER)}
            for task in self.eval_tasks
        ]
        return digest(pack([tasks, self.harnesses, self.servers, limits, judge]).decode("latin-1"))

    def draw(self, draw: int) -> Task:
        epoch, position = divmod(draw, len(self.tasks))
        if self._epoch[0] != epoch:
            self._epoch = (
                epoch,
                random.Random(f"{self.settings.seed} epoch {epoch}").sample(self.tasks, len(self.tasks)),
            )
        return self._epoch[1][position]


def read_plan(file: CampaignFile, purpose: Purpose) -> Plan:
    settings = _with_folders(file)
    if purpose == "rig":
        changes = {"run_dir": settings.run_dir / "rig", "rig": settings.rig or RigSettings()}
        settings = settings.model_copy(update=changes)
    if purpose == "eval" and not settings.eval_tasks:
        raise file.error(("eval_tasks",), "this is required for an evaluation")
    if not settings.tasks and (purpose in ("train", "rig") or not settings.eval_tasks):
        raise file.error(("tasks",), "this is required")
    if purpose == "train" and settings.temperature < 0.01:
        raise file.error(("temperature",), "training needs samples that differ, so at least 0.01")
    if purpose == "train" and settings.engine.url:
        raise file.error(("engine", "url"), "a hosted model gives no tokens to train on. `arborl eval` can score it")
    with file.blaming("reward"):
        reward = read_reward(settings.reward, file.folder("reward")) if settings.reward else None
    with file.blaming("model"):
        model = settings.model if settings.engine.url else find_model(settings.model, file.folder("model"))
    skipped: list[str] = []
    paths = settings.tasks, settings.eval_tasks, settings.warm_start and settings.warm_start.tasks
    options = reward, skipped if settings.skip_unsupported else None, bool(settings.checklist.file), Stems()
    tasks, eval_tasks, warm_tasks = fitted(file, *(read_tasks(path, *options) if path else [] for path in paths))
    tasks, eval_tasks, warm_tasks = changed(settings.tuning, tasks, eval_tasks, warm_tasks)
    if purpose == "rig":
        settings, eval_tasks = settings.model_copy(update={"eval_tasks": None}), []
    # A solution with files of its own cannot be played as one command.
    warm_tasks = [task for task in warm_tasks if task.actions or (task.solution and not task.solution.files)]
    harnesses, servers = read_harnesses(file), read_servers(file)
    plan = Plan(settings, model, harnesses, tasks, eval_tasks, servers, warm_tasks, skipped, purpose)
    plan.skills = read_bank(settings.skills, {task.id for task in eval_tasks}) if settings.skills else None
    check_fit(plan, file)
    return plan


def _with_folders(file: CampaignFile) -> Campaign:
    """A frozen model that is a folder is named as any node can find it."""
    settings = file.settings

    def found(section: Any, *key: str) -> Any:
        if not section or section.url:
            return section
        with file.blaming(*key, "model"):
            return section.model_copy(update={"model": str(find_model(section.model, file.folder(*key, "model")))})

    rig = settings.rig and settings.rig.model_copy(update={"designer": found(settings.rig.designer, "rig", "designer")})
    models = {name: found(getattr(settings, name), name) for name in ("judge", "simulator")}
    return settings.model_copy(update=models | {"rig": rig})
