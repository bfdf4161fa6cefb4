"""The `engine` section of a campaign file, and how an outside endpoint is named."""

from pydantic import Field, HttpUrl

from trees.sections import Section


class EndpointSettings(Section):
    url: HttpUrl | None = None  # OpenAI-compatible, up to and including /v1
    api_key_env: str | None = None  # the name of the variable that holds its key
    concurrency: int = Field(32, ge=1)


class EngineSettings(EndpointSettings):
    """With a `url`, `model` is a name at that endpoint, and can be evaluated but not trained."""

    cache_tokens: int | None = Field(None, ge=1, le=1 << 24)  # None takes a share of the memory
