"""What a campaign says of a set of devices, and what a task says to one of them."""

import re
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, IPvAnyAddress, model_validator

from sandboxes.settings import VariableName
from trees.sections import AnyCase, OneOrMany, Section
from worlds.devices.actions import ACTIONS

KINDS = {"browser": "browser", "http": "mobileworld", "https": "mobileworld", "docker": "mobileworld", "adb": "adb"}
COPIED = ("browser://", "docker://")  # these make devices. The others name one that exists
FORMS = (
    r"browser://|docker://\S+|https?://[^\s/?#@]+(/[^\s?#]*)?(\?device=[\w.:-]+)?|adb://\w[\w.:-]*(\?server=\S+:\d+)?"
)


def kind_of(url: str) -> str:
    return KINDS[url.partition("://")[0]]


def _url(text: str) -> str:
    scheme, mark, rest = text.strip().partition("://")
    if not re.fullmatch(FORMS, url := scheme.lower() + mark + rest):
        raise ValueError(f"{text!r} is not browser://, http://HOST:PORT, docker://IMAGE or adb://SERIAL")
    if url.startswith("http"):
        _ = urlsplit(url).port  # which objects to one that is no port
    return url if url in COPIED else url.rstrip("/")


def _action(name: str) -> str:
    if name not in ACTIONS:
        raise ValueError(f"{name!r} is not one of {', '.join(ACTIONS)}")
    return name


class ContainerSettings(Section):
    port: int = Field(6800, ge=1, le=65535)  # of the MobileWorld server inside
    address: IPvAnyAddress | None = None  # where that port is published; None is loopback
    network: str | None = None
    privileged: bool = False
    env: Annotated[list[VariableName], OneOrMany] = Field(default_factory=list)  # names: values are never stored


class DeviceSettings(Section):
    urls: Annotated[list[Annotated[str, AfterValidator(_url)]], OneOrMany] = Field(min_length=1)
    copies: int = Field(4, ge=1, le=1024)  # of each browser:// and docker://
    spares: int = Field(0, ge=0)  # kept back for episodes whose device has died
    containers: ContainerSettings = ContainerSettings()
    pages: Path | None = None  # a browser's; None takes MiniWoB++

    actions: Annotated[list[Annotated[str, AnyCase, AfterValidator(_action)]], OneOrMany] = Field(default_factory=list)
    grid: int | None = Field(None, ge=2, le=10000)  # None gives points in pixels
    settle: float | None = Field(None, ge=0)  # seconds from an action to its screenshot; None follows the device
    replay: bool | None = None  # None replays where a reset undoes everything

    step_timeout: float = Field(60, gt=0)
    start_timeout: float = Field(600, gt=0)  # for a container to boot, or a task to be set up
    wait_timeout: float = Field(3600, gt=0)  # for a free device
    lease: float = Field(60, gt=0)  # how long a holder may be silent
    rest: float = Field(300, ge=0)  # for a call that was never answered to run its course

    @property
    def kind(self) -> str:
        return kind_of(self.urls[0])

    @property
    def places(self) -> list[str]:
        """A URL for each device."""
        return [url for url in self.urls for _ in range(self.copies if url.startswith(COPIED) else 1)]

    @model_validator(mode="before")
    @classmethod
    def _by_urls(cls, value: Any) -> Any:
        return {"urls": value} if isinstance(value, str | list) else value

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if len(kinds := set(map(kind_of, self.urls))) > 1:
            raise ValueError(f"urls: one world has one kind of device, and here are {' and '.join(sorted(kinds))}")
        if twice := [url for url in self.urls if self.urls.count(url) > 1]:
            raise ValueError(f"urls: {twice[0]} is named twice, and would have two users")
        if self.spares >= len(self.places):
            raise ValueError(f"spares: {self.spares} of {len(self.places)} devices leaves none to work with")
        return self


class DeviceTask(Section):
    """A browser or a MobileWorld server knows its tasks by name. For `adb`, the rest spells one out."""

    task: str = ""
    goal: str = ""
    setup: Annotated[list[str], OneOrMany] = Field(default_factory=list)  # commands for the device's shell
    verify: str = ""  # another: exit 0 scores 1
    answer: str | None = None  # what the agent must answer
