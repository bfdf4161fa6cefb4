"""The `engine` section of a campaign file."""

from pydantic import BaseModel, ConfigDict, Field


class EngineSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    cache_tokens: int | None = Field(None, ge=1, le=1 << 24)  # None takes a share of the memory
