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
    args: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    files: Annotated[list[Path] | dict[FileName, str] | None, OneOrMany] = None
    requirements: Annotated[list[str], OneOrMany] = Field(default_factory=list)  # for pip, or files that list them
    env: dict[VariableName, str] = Field(default_factory=dict)


class ServerSettings(ProgramSettings):
    command: Command

    @model_validator(mode="before")
    @classmethod
    def _by_command(cls, value: Any) -> Any:
        if isinstance(value, dict) and "url" in value:
            raise ValueError("a server is a command that speaks stdio, and cannot be a URL")
        return {"command": value} if isinstance(value, str) else value


class HarnessSettings(ProgramSettings):
    name: str = Field(min_length=1)  # with no command and no preset, it is the preset
    preset: str | None = None
    image: str | None = None  # a name to pull, or a folder with a Dockerfile
    weight: float = Field(1.0, gt=0)
    train: Annotated[Train | None, AnyCase] = None

    trimmed: bool = False
    max_turns: int | None = Field(None, ge=1)
    config: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class WarmStart(Section):
    runs: Annotated[list[Location], OneOrMany] = Field(default_factory=list)  # their rollouts, by any model
    tasks: Path | None = None  # their solutions, played through each preset
    min_reward: float = 1.0
    epochs: int = Field(1, ge=1)
    batch_size: int = Field(16, ge=1)
    learning_rate: float = Field(1e-5, gt=0)


class Campaign(Section):
    run_dir: Location
    model: str = Field(min_length=1)
    harnesses: Annotated[list[HarnessSettings], OneOrMany] = Field(min_length=1)
    tasks: Path | None = None
    reward: str | None = None  # file.py:function, for tasks with no verifier of their own
    skip_unsupported: bool = False
    mcp_servers: dict[ServerName, ServerSettings] = Field(default_factory=dict)
    worlds: dict[str, WorldSettings] = Field(default_factory=dict)
    wrappers: Stack = Field(default_factory=list)  # around every training task
    variants: Path | None = None  # wrappers by task id, as `arborl rig` writes them
    tuning: Annotated[list[Path], OneOrMany] = Field(default_factory=list)  # from `arborl checklist tune` and `merge`
    skills: Path | None = None  # notes for the prompts, as `arborl skills extract` writes them

    eval_tasks: Path | None = None
    eval_samples: int = Field(1, ge=1, le=1024)
    eval_every: int | None = Field(None, ge=1)

    algorithm: Annotated[Literal["grpo", "ppo", "gigpo"], AnyCase] = "grpo"
    steps: int = Field(200, ge=0)
    tasks_per_step: int = Field(32, ge=1, le=4096)
    group_size: int = Field(8, ge=1, le=1024)
    learning_rate: float = Field(1e-6, ge=0)
    max_staleness: int = Field(2, ge=0, le=32)
    replay: float = Field(0.0, ge=0, le=1)  # groups that train a second time, as a share of tasks_per_step
    seed: int = Field(0, ge=0, lt=1 << 63)

    temperature: float = Field(1.0, ge=0, le=100)
    max_new_tokens: int = Field(8192, ge=1, le=1 << 24)
    context_length: int | None = Field(None, ge=2, le=1 << 24)
    image_pixels: int | None = Field(None, ge=1024)  # a larger image is shrunk. None is the model's own limit
    dtype: Annotated[Precision, AnyCase] = "auto"
    timeout: float | None = Field(None, gt=0)  # None takes the task's own, or else 900 seconds
    keep_rollouts: int = Field(200, ge=0)  # updates whose rollouts are kept
    wandb: str | None = None  # a project at Weights & Biases
    patience: float = Field(7200.0, gt=0)  # seconds to wait for any one piece of work before giving up

    sandbox: SandboxSettings = SandboxSettings()
    engine: EngineSettings = EngineSettings()
    learner: LearnerSettings = LearnerSettings()
    checklist: ChecklistSettings = ChecklistSettings()
    gigpo: GigpoSettings = GigpoSettings()
    judge: ModelSettings | None = None
    simulator: ModelSettings | None = None  # it plays tools. With none, the judge does
    rig: Annotated[RigSettings | None, BeforeValidator(_switch)] = None
    warm_start: WarmStart | None = None

    @property
    def adapts(self) -> bool:
        """Whether an update's rollouts depend on the updates before."""
        return bool(self.rig) or self.checklist.adapts

    def frozen_models(self) -> dict[str, ModelSettings]:
        sections = {"judge": self.judge, "simulator": self.simulator, "rig.designer": self.rig and self.rig.designer}
        return {name: section for name, section in sections.items() if section}
