"""The `judge` section of a campaign file."""

from pydantic import Field, HttpUrl

from proxy.settings import EndpointSettings


class JudgeSettings(EndpointSettings):
    url: HttpUrl
    model: str = Field(min_length=1)
