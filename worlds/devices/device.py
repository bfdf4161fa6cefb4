"""What every device offers. An object is one user's connection to it, for one episode."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from worlds.devices.screens import Screen
from worlds.devices.settings import DeviceSettings, DeviceTask
from worlds.world import Action, WorldFault


class DeviceFault(WorldFault):
    """The device said that it failed."""


class Unanswered(DeviceFault):
    """The device said nothing, so what it was sent may have happened, or may happen yet."""


@dataclass(frozen=True)
class Effect:
    said: str = ""
    done: bool = False  # the device itself ended the task
    refused: bool = False  # and `said` is why


class Device(ABC):
    """No method tries anything twice or keeps a deadline: those are for the holder of the lease."""

    ACTIONS: ClassVar[tuple[str, ...]]
    SETTLE: ClassVar[float] = 1.0
    RESETS: ClassVar[bool] = True  # starting a task undoes all that was done before, so an episode can be replayed

    def __init__(self, url: str, settings: DeviceSettings) -> None:
        self.url, self.settings = url, settings

    @classmethod
    @abstractmethod
    def objection(cls, settings: DeviceSettings, task: DeviceTask) -> str | None:
        """What is wrong with a task, as far as can be told with no device."""

    @abstractmethod
    async def check(self) -> None:
        """Raise a DeviceFault unless it is healthy."""

    @abstractmethod
    async def start(self, task: DeviceTask, seed: int) -> str:
        """Returns the goal."""

    @abstractmethod
    async def act(self, action: Action) -> Effect:
        """The action is well formed, and its points are in pixels."""

    @abstractmethod
    async def look(self) -> Screen: ...

    @abstractmethod
    async def score(self) -> float: ...

    async def stop(self) -> None:  # noqa: B027 (a phone has nothing to tear down)
        """Tear the task down."""
