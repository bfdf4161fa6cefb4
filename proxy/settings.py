"""The `engine` section of a campaign file, and how an outside endpoint is named."""

from typing import Annotated, Literal

from pydantic import Field, HttpUrl

from trees.sections import AnyCase, OneOrMany, Section


class EndpointSettings(Section):
    url: HttpUrl | None = None  # OpenAI-compatible, up to and including /v1
    api_key_env: str | None = None  # the name of the variable that holds its key
    concurrency: int = Field(32, ge=1)


class EngineSettings(EndpointSettings):
    """With a `url`, `model` is a name at that endpoint, and can be evaluated but not trained."""

    # None, for each of these, follows the hardware.
    kind: Annotated[Literal["embedded", "vllm"] | None, AnyCase] = None
    gpus: int | None = Field(None, ge=1)
    tensor_parallel: int | None = Field(None, ge=1)
    transfer: Annotated[Literal["nccl", "disk"] | None, AnyCase] = None
    cache_tokens: int | None = Field(None, ge=1, le=1 << 24)  # of the embedded engine

    servers: Annotated[list[HttpUrl], OneOrMany] = Field(default_factory=list)  # vLLM, running already
    command: str = ""  # in place of `vllm serve`
    args: Annotated[list[str], OneOrMany] = Field(default_factory=list)
