"""What a campaign file may say."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from grading.settings import JudgeSettings
from learner.settings import LearnerSettings
from proxy.settings import EngineSettings
from sandboxes.job import Command, FileName
from sandboxes.settings import SandboxSettings, ServerName, VariableName
from trees.filters import Train
from trees.model_folder import Precision
from trees.sections import AnyCase, OneOrMany, Section
from trees.storage import location


def _location(value: object) -> Path:
    if isinstance(value, dict | list):
        raise ValueError("it should be a folder, or a URL such as s3://bucket/run")
    return location(value)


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

    eval_tasks: Path | None = None
    eval_samples: int = Field(1, ge=1, le=1024)
    eval_every: int | None = Field(None, ge=1)

    algorithm: Annotated[Literal["grpo", "ppo"], AnyCase] = "grpo"
    steps: int = Field(200, ge=0)
    tasks_per_step: int = Field(32, ge=1, le=4096)
    group_size: int = Field(8, ge=1, le=1024)
    learning_rate: float = Field(1e-6, ge=0)
    max_staleness: int = Field(2, ge=0, le=32)
    seed: int = Field(0, ge=0, lt=1 << 63)

    temperature: float = Field(1.0, ge=0, le=100)
    max_new_tokens: int = Field(8192, ge=1, le=1 << 24)
    context_length: int | None = Field(None, ge=2, le=1 << 24)
    dtype: Annotated[Precision, AnyCase] = "auto"
    timeout: float | None = Field(None, gt=0)  # None takes the task's own, or else 900 seconds
    keep_rollouts: int = Field(200, ge=0)  # updates whose rollouts are kept
    wandb: str | None = None  # a project at Weights & Biases
    patience: float = Field(7200.0, gt=0)  # seconds to wait for any one piece of work before giving up

    sandbox: SandboxSettings = SandboxSettings()
    engine: EngineSettings = EngineSettings()
    learner: LearnerSettings = LearnerSettings()
    judge: JudgeSettings | None = None
    warm_start: WarmStart | None = None
