"""A node's station, and which station takes the next rollout."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from actors.messages import Handle
from sandboxes.job import Image

RESOURCE = "sandbox"  # if any node has this in Ray, only those that do run sandboxes
MOST_FAULTS, REST_SECONDS = 3, 60.0


@dataclass(eq=False)
class Station:
    node: str
    proxy: Handle
    sandbox: Handle
    reward: Handle
    assembler: Handle
    slots: int = 0  # until it has started
    busy: int = 0
    wanted: bool = True
    faults: int = 0  # in a row
    faulted_at: float = 0.0
    images: dict[Image, asyncio.Task[None]] = field(default_factory=dict)  # that it has, or is getting

    @property
    def handles(self) -> list[Handle]:
        return [self.proxy, self.sandbox, self.reward, self.assembler]

    def ended(self, fault: bool) -> None:
        self.faults, self.faulted_at = (self.faults + 1, time.monotonic()) if fault else (0, 0.0)

    def has_room(self) -> bool:
        """A sick node faults at once, so it would always be the least busy. It rests, and then tries one rollout."""
        if self.faults < MOST_FAULTS:
            return self.busy < self.slots
        return not self.busy and time.monotonic() - self.faulted_at >= REST_SECONDS


def wanted_nodes(resources: Mapping[str, Mapping[str, float]], autoscaled: bool) -> list[str]:
    """If sandbox nodes have been asked for, no other stands in while they come."""
    return [node for node, has in resources.items() if RESOURCE in has] or ([] if autoscaled else list(resources))


def in_use(stations: Iterable[Station]) -> list[Station]:
    return [station for station in stations if station.slots and station.wanted]


def choose(stations: Iterable[Station], image: Image | None) -> Station | None:
    """One with room that has the image, or else the least busy. If all are faulting, the soundest does not rest."""
    usable = in_use(stations)
    soundest = min(usable, key=lambda s: s.faults, default=None)
    free = (s for s in usable if s.has_room() or (s is soundest and s.busy < s.slots))
    return min(free, key=lambda s: (image not in s.images, s.busy / s.slots), default=None)
