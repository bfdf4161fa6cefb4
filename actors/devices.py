"""The one pool of devices that all the nodes share. Only leases pass through it, and never screens."""

import warnings
from dataclasses import dataclass
from typing import Any

import ray

from actors.base import Actor
from actors.messages import Handle, message
from campaign.devices import close_pools, pools_of
from campaign.setup import Setup
from trees.errors import Failure
from worlds.devices.lease import Lease, Parting
from worlds.devices.settings import DeviceSettings
from worlds.world import WorldFault


class DevicePool(Actor):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._pools = pools_of(self.settings)
        with warnings.catch_warnings(action="ignore"):  # Ray warns here of its own use of an old name
            self._restarted = ray.get_runtime_context().was_current_actor_reconstructed

    @message
    async def start(self) -> None:
        for pool in self._pools.values():
            pool.open(self._restarted)

    @message
    async def acquire(self, world: str, spare: bool) -> Lease:
        self._pools[world].open(self._restarted)
        try:
            return await self._pools[world].acquire(spare)
        except WorldFault as fault:
            raise Failure(str(fault)) from None

    @message
    async def renew(self, world: str, token: str) -> bool:
        return await self._pools[world].renew(token)

    @message
    async def release(self, world: str, token: str, parting: Parting) -> None:
        await self._pools[world].release(token, parting)

    @message
    async def close(self) -> None:
        await close_pools(self._pools)


@dataclass(frozen=True)
class RemotePool:
    actor: Handle
    world: str
    settings: DeviceSettings

    async def acquire(self, spare: bool = False) -> Lease:
        return await self._ask("acquire", spare)

    async def renew(self, token: str) -> bool:
        return await self._ask("renew", token)

    async def release(self, token: str, parting: Parting) -> None:
        await self._ask("release", token, parting)

    async def _ask(self, method: str, *arguments: object) -> Any:
        try:
            return await self.actor.ask(method, self.world, *arguments)
        except Failure as error:
            raise WorldFault(str(error)) from error
