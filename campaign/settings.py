"""What a campaign file may say."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, model_validator

from grading.settings import ChecklistSettings, GigpoSettings, ModelSettings
from learner.settings import LearnerSettings
from proxy.settings import EngineSettings
from sandboxes.job import Command, FileName
from sandboxes.settings import SandboxSettings, ServerName, VariableName
from trees.filters import Train
from trees.model_folder import Precision
from trees.sections import AnyCase, OneOrMany, Section
from trees.storage import location
from worlds.blueprint import WorldSettings
from worlds.rigger import RigSettings
from worlds.stack import Stack


def _location(value: object) -> Path:
    if isinstance(value, dict | list):
        raise ValueError("it should be a folder, or a URL such as s3://bucket/run")
    return location(value)


def _switch(value: Any) -> Any:
    """A section that has nothing required may be given as true or false."""
    return {"true": {}, "false": None}.get(str(value).lower(), value) if isinstance(value, str | bool) else value


Location = Annotated[Path, PlainValidator(_location), PlainSerializer(str, when_used="json")]


class ProgramSettings(Section):
    command: Command | None = None
    """A shell command, which starts in the workspace."""
    args: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    """More arguments for the command, or for the preset."""
    files: Annotated[list[Path] | dict[FileName, str] | None, OneOrMany] = None
    """Files and folders for the workspace, or names with their contents. By default, the scripts that the command
    names, if they lie in or below the folder of the campaign file. They are removed before grading."""
    requirements: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    """Packages for pip, or files that list them. They are installed once, with Python 3.15, first on `PATH`."""
    env: dict[VariableName, str] = Field(default_factory=dict)
    """Plain variables. They are stored with the run, so [grant](sandboxes.md#hosts-and-keys) secrets instead."""


class ServerSettings(ProgramSettings):
    command: Command
    """A program that speaks MCP over stdio."""

    @model_validator(mode="before")
    @classmethod
    def _by_command(cls, value: Any) -> Any:
        if isinstance(value, dict) and "url" in value:
            raise ValueError("a server is a command that speaks stdio, and cannot be a URL")
        return {"command": value} if isinstance(value, str) else value


class HarnessSettings(ProgramSettings):
    name: str = Field(min_length=1)
    """With no `command` and no `preset`, it is the preset."""
    preset: str | None = None
    """The preset, if `name` is something else: for two variants of one."""
    image: str | None = None
    """A Docker image, or a folder with a Dockerfile."""
    weight: float = Field(1.0, gt=0)
    """How often a task is given this harness, against the others."""
    train: Annotated[Train | None, AnyCase] = None
    """The main line only, or every reply that was delivered. By default `main` for a preset, and else `all`."""

    trimmed: bool = False
    """For small models: a preset gets a short system prompt, and only the shell and MCP tools."""
    max_turns: int | None = Field(None, ge=1)
    """A limit on a preset's turns."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Merged into a preset's own configuration."""

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class WarmStart(Section):
    runs: Annotated[list[Location], OneOrMany] = Field(default_factory=list)
    """Run folders to take rollouts from. Another model's replies are rendered in this model's tokens."""
    tasks: Path | None = None
    """Tasks whose `solution` is played through each preset."""
    min_reward: float = 1.0
    """A rollout that scored less is left out."""
    epochs: int = Field(1, ge=1)
    """Passes over the rollouts."""
    batch_size: int = Field(16, ge=1)
    """Rollouts in each optimiser step."""
    learning_rate: float = Field(1e-5, gt=0)
    """For the warm start alone."""


class Campaign(Section):
    run_dir: Location
    """A folder or `s3://bucket/path`. By default `runs/NAME`, after the campaign file."""
    model: str = Field(min_length=1)
    """A hub name, a folder, or a run's folder for its latest weights. A folder may be in `s3://`."""
    harnesses: Annotated[list[HarnessSettings], OneOrMany] = Field(min_length=1)
    """[Presets' names, or commands](harnesses.md)."""
    tasks: Path | None = None
    """A file or a folder of [tasks](tasks.md) to train on."""
    reward: str | None = None
    """`file.py:function`, for tasks with no verifier of their own."""
    skip_unsupported: bool = False
    """Leave out tasks that need a feature that arborl lacks."""
    mcp_servers: dict[ServerName, ServerSettings] = Field(default_factory=dict)
    """[MCP servers](harnesses.md#mcp-servers) for every rollout, by name."""
    worlds: dict[str, WorldSettings] = Field(default_factory=dict)
    """[Worlds](worlds.md) that tasks may name."""
    wrappers: Stack = Field(default_factory=list)
    """[Wrappers](worlds.md#wrappers) around every training task."""
    variants: Path | None = None
    """A file of wrappers by task id, as `arborl rig` writes it."""
    tuning: Annotated[list[Path], OneOrMany] = Field(default_factory=list)
    """Files of [changes to checklists](labelling.md), from `arborl checklist tune` and `merge`."""
    skills: Path | None = None
    """A [bank of notes](skills.md) for the prompts, as `arborl skills extract` writes it."""

    eval_tasks: Path | None = None
    """Held-out tasks, scored before the first update and after the last."""
    eval_samples: int = Field(1, ge=1, le=1024)
    """Rollouts of each held-out task, in each harness."""
    eval_every: int | None = Field(None, ge=1)
    """Also score them after every so many updates."""

    algorithm: Annotated[Literal["grpo", "ppo", "gigpo"], AnyCase] = "grpo"
    """See [Training](training.md)."""
    steps: int = Field(200, ge=0)
    """Updates to make."""
    tasks_per_step: int = Field(32, ge=1, le=4096)
    """Groups in each update. Tasks are drawn without replacement, epoch by epoch."""
    group_size: int = Field(8, ge=1, le=1024)
    """Rollouts of each task."""
    learning_rate: float = Field(1e-6, ge=0)
    """For AdamW, at the peak of `learner.schedule`."""
    max_staleness: int = Field(2, ge=0, le=32)
    """No trained token is more updates old than this."""
    replay: float = Field(0.0, ge=0, le=1)
    """Groups that train a second time, as a share of `tasks_per_step`."""
    seed: int = Field(0, ge=0, lt=1 << 63)
    """For the order of tasks, and for sampling."""

    temperature: float = Field(1.0, ge=0, le=100)
    """It applies whatever a harness asks for. There is no top-k or top-p."""
    max_new_tokens: int = Field(8192, ge=1, le=1 << 24)
    """For each call."""
    context_length: int | None = Field(None, ge=2, le=1 << 24)
    """The same for harness, engine and learner. By default the model's own, up to 65,536."""
    image_pixels: int | None = Field(None, ge=1024)
    """A larger [image](images.md) is shrunk to about this many. By default, the model's own limit."""
    dtype: Annotated[Precision, AnyCase] = "auto"
    """`auto` is `bfloat16` where the hardware has it."""
    timeout: float | None = Field(None, gt=0)
    """Seconds for a rollout, not counting its waits for the engine. By default the task's own, or else 900."""
    keep_rollouts: int = Field(200, ge=0)
    """The updates whose rollouts are [kept](runs.md#pruning)."""
    wandb: str | None = None
    """A project at Weights & Biases."""
    patience: float = Field(7200.0, gt=0)
    """Seconds to wait for any one piece of work before the run stops."""

    sandbox: SandboxSettings = SandboxSettings()
    """[Isolation and limits](sandboxes.md)."""
    engine: EngineSettings = EngineSettings()
    """What [samples](gpus.md) from the policy."""
    learner: LearnerSettings = LearnerSettings()
    """The [loss, the optimiser](training.md) and checkpoints."""
    checklist: ChecklistSettings = ChecklistSettings()
    """[Checklist rewards](checklists.md)."""
    gigpo: GigpoSettings = GigpoSettings()
    """For [`algorithm: gigpo`](training.md#gigpo)."""
    judge: ModelSettings | None = None
    """The model that [judges](tasks.md#judges) rubrics and checklists."""
    simulator: ModelSettings | None = None
    """The model that [plays tools](checklists.md#simulated-tools). With none, the judge does."""
    rig: Annotated[RigSettings | None, BeforeValidator(_switch)] = None
    """The [rigger](worlds.md#the-rigger). `true` turns it on with its defaults."""
    warm_start: WarmStart | None = None
    """[Supervised training](training.md#warm-start) before the first update."""

    @property
    def adapts(self) -> bool:
        """Whether an update's rollouts depend on the updates before."""
        return bool(self.rig) or self.checklist.adapts

    def frozen_models(self) -> dict[str, ModelSettings]:
        sections = {"judge": self.judge, "simulator": self.simulator, "rig.designer": self.rig and self.rig.designer}
        return {name: section for name, section in sections.items() if section}
