"""The holder's side of a lease: it is renewed while it is held, and no call goes out without it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import Any, Literal, Protocol

from trees.wire import record
from worlds.devices.device import Device, DeviceFault, Unanswered
from worlds.devices.kinds import DEVICES
from worlds.devices.settings import DeviceSettings
from worlds.world import WorldFault

Parting = Literal["well", "unanswered"]  # whether every call that the device was sent is known to be over


@record
class Lease:
    token: str
    url: str


class Lender(Protocol):
    """A pool, here or on another machine. One that cannot be reached raises WorldFault."""

    @property
    def settings(self) -> DeviceSettings: ...

    async def acquire(self, spare: bool = False) -> Lease: ...

    async def renew(self, token: str) -> bool: ...

    async def release(self, token: str, parting: Parting) -> None: ...


class Held:
    """After one fault the device is sent nothing more, so no call is ever repeated on it."""

    def __init__(self, lender: Lender, lease: Lease, settings: DeviceSettings) -> None:
        self._lender, self._lease, self._settings = lender, lease, settings
        self._device = DEVICES[settings.kind](lease.url, settings)
        self._lapses = monotonic() + settings.lease
        self._fault: DeviceFault | None = None
        self._latest: asyncio.Task[Any] | None = None
        self._renewing = asyncio.create_task(self._renew())

    async def call[T](self, work: Callable[[Device], Awaitable[T]], seconds: float | None = None) -> T:
        """A call runs to its end even if its caller is cancelled, and the next one waits for it."""
        self._latest = asyncio.create_task(self._call(self._latest, work, seconds or self._settings.step_timeout))
        return await asyncio.shield(self._latest)

    async def release(self) -> None:
        await asyncio.shield(self._release())

    async def _call[T](
        self, earlier: asyncio.Task[Any] | None, work: Callable[[Device], Awaitable[T]], limit: float
    ) -> T:
        if earlier:
            await asyncio.gather(earlier, return_exceptions=True)
        if not self._fault and monotonic() >= self._lapses:
            self._fault = DeviceFault(f"the lease on {self._lease.url} has lapsed")
        if self._fault:
            raise self._fault
        try:
            async with asyncio.timeout(limit):
                return await work(self._device)
        except TimeoutError:
            self._fault = Unanswered(f"{self._lease.url} did not answer in {limit:g} s")
        except DeviceFault as fault:
            self._fault = fault
        raise self._fault

    async def _release(self) -> None:
        try:
            await self.call(lambda device: device.stop())
        except DeviceFault:
            if self._settings.kind == "browser":  # a tab is ours alone, whatever became of the lease
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._device.stop(), self._settings.step_timeout)
        finally:
            self._renewing.cancel()
            with suppress(WorldFault):  # then the lease lapses
                parting: Parting = "unanswered" if isinstance(self._fault, Unanswered) else "well"
                await self._lender.release(self._lease.token, parting)

    async def _renew(self) -> None:
        while self._lapses:
            await asyncio.sleep(self._settings.lease / 4)
            asked = monotonic()
            with suppress(WorldFault):
                self._lapses = asked + self._settings.lease if await self._lender.renew(self._lease.token) else 0
