"""What `arborl ground` is told."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from campaign.grounding.benchmarks import BENCHMARKS
from campaign.grounding.coordinates import MAX_PIXELS, MIN_PIXELS, Convention, plain_name
from campaign.inputs import below, suggestion
from campaign.tasks.task import read_fields
from proxy.settings import EndpointSettings
from trees.errors import BadInput
from trees.sections import AnyCase

Local = Annotated[Path, BeforeValidator(lambda name: below(Path.cwd(), name))]
SLOT = "{instruction}"


class GroundSettings(EndpointSettings):
    benchmark: str
    annotations: Local
    images: Local | None = None
    model: str | None = None  # without one, the file's own predictions are judged
    run_dir: str | None = None
    coordinates: Annotated[Convention | None, AnyCase] = None
    max_pixels: int = Field(MAX_PIXELS, ge=2 * MIN_PIXELS)
    prompt: str | None = None
    max_new_tokens: int = Field(512, ge=1)
    shards: int | None = Field(None, ge=1, le=256)
    limit: int | None = Field(None, ge=1)

    @field_validator("benchmark")
    @classmethod
    def _known(cls, given: str) -> str:
        if name := next((name for name in BENCHMARKS if plain_name(name) == plain_name(given)), None):
            return name
        raise ValueError(f"{given!r} is not one of {', '.join(BENCHMARKS)}")

    @field_validator("prompt")
    @classmethod
    def _has_slot(cls, given: str | None) -> str | None:
        if given is not None and SLOT not in given:
            raise ValueError(f"it needs {SLOT}, where the question goes")
        return given


def read_settings(benchmark: str, annotations: str, overrides: Sequence[str] = ()) -> GroundSettings:
    values: dict[str, Any] = {"benchmark": benchmark, "annotations": annotations}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise BadInput(f"{override!r} is not of the form key=value")
        if (key := key.strip().lower()) not in GroundSettings.model_fields:
            raise BadInput(f"{key}: unknown key{suggestion(key, GroundSettings.model_fields)}")
        values[key] = value or None
    settings = read_fields(GroundSettings, values)
    if settings.url and not settings.model:
        raise BadInput("model: with a url, this is required. It is the model's name there")
    return settings
