"""The sections of a campaign file that name a frozen model, and those of rewards finer than one a rollout."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from proxy.settings import EndpointSettings
from trees.sections import AnyCase, Section

Level = Literal["rollout", "turn", "step"]


class ModelSettings(EndpointSettings):
    """With no `url`, `model` is a hub name or a folder, and runs on an embedded engine."""

    model: str = Field(min_length=1)


class ChecklistSettings(Section):
    file: Path | None = None  # items for every task, or by task id
    weight: float = Field(0.5, ge=0, le=1)  # its share of the reward, where the task has a score of its own too
    level: Annotated[Level, AnyCase] = "rollout"
    easy_first: int = Field(0, ge=0)  # updates over which the extra weight of easy items fades
    tune_every: int | None = Field(None, ge=1)

    @property
    def adapts(self) -> bool:
        return bool(self.easy_first or self.tune_every)


class GigpoSettings(Section):
    anchors: Annotated[Literal["exact", "similar", "structure"], AnyCase] = "exact"
    similarity: float = Field(0.9, gt=0.5, le=1)
    gamma: float = Field(0.95, gt=0, le=1)
    omega: float = Field(1.0, ge=0)
    normalize: bool = False
    process_reward: bool = False
