"""A task, whichever format it was read from."""

from collections.abc import Collection
from dataclasses import field
from difflib import get_close_matches
from functools import cache, lru_cache
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from campaign.documents import Document
from campaign.inputs import Slip
from grading.checklist import UserTurn
from grading.judge import Rubric
from grading.verifier import Verifier
from sandboxes.harness import Program
from sandboxes.job import Place
from trees.errors import BadInput
from trees.wire import record
from worlds.blueprint import Blueprint
from worlds.world import Action


@record
class Task:
    id: str
    prompt: str
    files: dict[str, bytes]
    verifier: Verifier | None  # None if the rubric is all
    solution: Program | None = None
    rubric: Rubric | None = None
    place: Place = Place()
    timeout: float | None = None
    env: dict[str, str] = field(default_factory=dict)
    servers: dict[str, Program] = field(default_factory=dict)
    turns: tuple[UserTurn, ...] = ()  # if it has a checklist or is a dialogue. The first is the prompt
    system: str = ""
    world: Blueprint | None = None
    wrappers: str = ""  # a stack, as JSON
    actions: tuple[Action, ...] = ()  # that solve it, one after another
    kind: str = ""

    @property
    def has_own_score(self) -> bool:
        """Apart from any checklist."""
        return bool(self.verifier or self.rubric or (self.world and self.world.scores))

    @property
    def can_chain(self) -> bool:
        """Its whole score is its world's, or else that of a verifier which reads only the workspace."""
        if self.world:
            return self.world.scores and not (self.verifier or self.rubric)
        return bool(self.verifier and self.verifier.kind != "reward" and not self.rubric)


class Unsupported(BadInput):
    """A sound task, which needs a feature that we lack."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"this task needs {feature}, which arborl does not support")


class Spelt(BaseModel):
    """Task formats allow keys that we do not know. But one that is nearly ours is a slip, and is refused."""

    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _no_slips(cls, given: Any) -> Any:
        if isinstance(given, dict) and (slip := slip_among(given := tidied(given), names_of(cls))):
            raise slip
        return given


def tidied(given: dict[str, Any]) -> dict[str, Any]:
    """Keys may be in any case. A null is as good as no key, and so is the NaN that pandas has for one."""
    return {key.strip().lower(): value for key, value in given.items() if value is not None and value == value}


@cache
def names_of(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(model.model_fields)


def slip_among(keys: Collection[str], names: frozenset[str]) -> Slip | None:
    for key in keys:
        if key not in names and (meant := _nearly(key, names)) and meant not in keys:
            return Slip(key, meant)
    return None


@lru_cache(4096)
def _nearly(key: str, names: frozenset[str]) -> str | None:
    return next(iter(get_close_matches(key, names, 1, 0.85)), None)


def read_fields[Fields: BaseModel](model: type[Fields], data: Any) -> Fields:
    if not isinstance(data, dict):
        raise BadInput("a task is a JSON object")
    return Document().read(model, tidied(data), ())
