"""Lends each device to one user at a time, and nurses those that fail.

    free ──acquire──▶ lent ──release, or the lease lapses──▶ rested or restarted, if in doubt ──▶ checked ──▶ free

A lent device is never checked: asking MobileWorld for its health can restart the emulator.
"""

import asyncio
import math
import secrets
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from worlds.devices.containers import Container
from worlds.devices.device import DeviceFault
from worlds.devices.kinds import DEVICES
from worlds.devices.lease import Lease, Parting
from worlds.devices.settings import DeviceSettings
from worlds.world import WorldFault

BOOT_POLL_SECONDS = 0.5


@dataclass(eq=False)
class _Place:
    url: str
    container: Container | None
    trouble: str = ""  # why it failed its last check
    lapses: float = 0.0
    parted: asyncio.Queue[Parting] = field(default_factory=asyncio.Queue)


class Pool:
    def __init__(self, settings: DeviceSettings, name: str = "") -> None:
        """`name` is the same at every start of a run, and names its containers."""
        self.settings, name = settings, name or secrets.token_hex(6)
        self._places = [_Place(url, None) for url in settings.places]
        for number, place in enumerate(self._places):
            if (image := place.url.removeprefix("docker://")) != place.url:
                place.container = Container(image, f"arborl-{name}-{number}", settings.containers)
        self._free: deque[_Place] = deque()
        self._lent: dict[str, _Place] = {}
        self._waiting: dict[bool, deque[asyncio.Future[Lease]]] = {True: deque(), False: deque()}  # by `spare`
        self._last_healthy = -math.inf
        self._keepers: list[asyncio.Task[None]] = []

    def open(self, inherited: bool = False) -> None:
        """An `inherited` pool follows one that died, whose users may still be at work."""
        self._keepers = self._keepers or [asyncio.create_task(self._keep(it, inherited)) for it in self._places]

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        await asyncio.gather(*(place.container.remove() for place in self._places if place.container))

    async def acquire(self, spare: bool = False) -> Lease:
        """First come, first served, but an episode that needs a `spare` goes before those that have not begun."""
        self.open()
        turn: asyncio.Future[Lease] = asyncio.get_running_loop().create_future()
        self._waiting[spare].append(turn)
        self._lend()
        try:
            await asyncio.wait([turn], timeout=self.settings.wait_timeout)
        except asyncio.CancelledError:
            if not turn.cancel() and not turn.exception():
                await self.release(turn.result().token, "well")
            raise
        if turn.cancel():
            raise WorldFault(f"waited {self.settings.wait_timeout:g} s for a device: {self.census()}")
        return turn.result()

    async def renew(self, token: str) -> bool:
        if place := self._lent.get(token):
            place.lapses, self._last_healthy = monotonic() + self.settings.lease, monotonic()
        return bool(place)

    async def release(self, token: str, parting: Parting) -> None:
        if place := self._lent.pop(token, None):
            place.parted.put_nowait(parting)

    def census(self) -> dict[str, int]:
        free, lent = len(self._free), len(self._lent)
        return {"free": free, "lent": lent, "out": len(self._places) - free - lent}

    def _lend(self) -> None:
        working = sum(not place.trouble for place in self._places)
        kept_back = max(0, min(self.settings.spares, working - 1))
        # A blip is waited out, but not a set of devices of which none has ever answered.
        hopeless = not working and monotonic() - self._last_healthy > self.settings.start_timeout
        for spare, waiting in self._waiting.items():
            while waiting and (hopeless or len(self._free) > (0 if spare else kept_back)):
                if (turn := waiting.popleft()).done():
                    continue
                if hopeless:
                    turn.set_exception(WorldFault(f"no device is healthy: {self._places[0].trouble}"))
                    continue
                place, token = self._free.popleft(), secrets.token_hex(16)
                self._lent[token], place.lapses = place, monotonic() + self.settings.lease
                turn.set_result(Lease(token, place.url))

    async def _keep(self, place: _Place, inherited: bool) -> None:
        """The whole life of one device."""
        settings, is_tab = self.settings, self.settings.kind == "browser"
        if place.container:
            await self._revive(place, place.container, fresh=True)
        elif inherited and not is_tab:
            await asyncio.sleep(settings.lease + settings.step_timeout)
        while True:
            while not await self._is_healthy(place):
                if not place.container or not await self._revive(place, place.container):
                    self._lend()
                    await asyncio.sleep(settings.lease / 4)
            if await self._offer(place) == "unanswered" and not is_tab:
                if place.container:
                    await self._revive(place, place.container)
                else:
                    place.trouble = f"{place.url} left a call unanswered"
                    self._lend()
                    await asyncio.sleep(settings.rest)

    async def _offer(self, place: _Place) -> Parting:
        """Until a user has parted with it, or it has been idle for long enough to need another check."""
        self._free.append(place)
        self._lend()
        place.lapses = monotonic() + self.settings.lease
        while (left := place.lapses - monotonic()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    return await place.parted.get()
        if place in self._free:
            self._free.remove(place)
            return "well"
        self._lent = {token: other for token, other in self._lent.items() if other is not place}
        return "unanswered" if place.parted.empty() else place.parted.get_nowait()

    async def _is_healthy(self, place: _Place) -> bool:
        if place.url.startswith("docker://"):
            return False  # it has never started
        trouble = await self._examine(place.url)
        if not trouble or not place.container:  # a container is given up only when it cannot be revived
            place.trouble = trouble
        if not trouble:
            self._last_healthy = monotonic()
        return not trouble

    async def _examine(self, url: str) -> str:
        try:
            async with asyncio.timeout(self.settings.step_timeout):
                await DEVICES[self.settings.kind](url, self.settings).check()
        except (DeviceFault, TimeoutError) as error:
            return str(error) or f"{url} did not answer in {self.settings.step_timeout:g} s"
        return ""

    async def _revive(self, place: _Place, container: Container, fresh: bool = False) -> bool:
        for remedy in [container.replace] if fresh else [container.restart, container.replace]:
            try:
                place.url, deadline = await remedy(), monotonic() + self.settings.start_timeout
            except DeviceFault as error:
                trouble = str(error)
                continue
            while (trouble := await self._examine(place.url)) and monotonic() < deadline:
                await asyncio.sleep(BOOT_POLL_SECONDS)
            if not trouble:
                break
        place.trouble = trouble
        self._lend()
        return not trouble
