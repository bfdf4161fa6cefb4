"""What a campaign file may say."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from learner.settings import LearnerSettings
from proxy.settings import EngineSettings
from sandboxes.job import Command, FileName
from sandboxes.settings import SandboxSettings
from trees.filters import Train
from trees.model_folder import Precision

AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class HarnessSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str = Field(min_length=1)
    command: Command | None = None  # with none, `name` is a preset
    files: Annotated[list[Path] | dict[FileName, str] | None, OneOrMany] = None
    train: Annotated[Train | None, AnyCase] = None
    max_turns: int | None = Field(None, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Campaign(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    run_dir: Path
    model: str = Field(min_length=1)
    harnesses: Annotated[list[HarnessSettings], OneOrMany] = Field(min_length=1)
    tasks: Path | None = None
    reward: str | None = None  # file.py:function, for tasks with no verifier of their own

    eval_tasks: Path | None = None
    eval_samples: int = Field(1, ge=1, le=1024)
    eval_every: int | None = Field(None, ge=1)

    algorithm: Annotated[Literal["grpo"], AnyCase] = "grpo"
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
    timeout: float = Field(900.0, gt=0)
    patience: float = Field(7200.0, gt=0)  # seconds to wait for any one piece of work before giving up

    sandbox: SandboxSettings = SandboxSettings()
    engine: EngineSettings = EngineSettings()
    learner: LearnerSettings = LearnerSettings()
