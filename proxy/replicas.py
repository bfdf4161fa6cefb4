"""Several engines as one. A rollout stays on one replica, and a group on one unless that is overloaded."""

from collections.abc import Sequence

from cachetools import LRUCache

from proxy.engine import Engine, Sample, SampleRequest

REMEMBERED = 1 << 16
SLACK, MARGIN = 1.25, 8  # a group's replica may have so many times the least load, and so many calls more


class Replicas:
    def __init__(self, engines: Sequence[Engine]) -> None:
        self._engines, self._loads = engines, [0] * len(engines)
        self._homes: LRUCache[tuple[str, str], int] = LRUCache(REMEMBERED)
        self._running: dict[str, int] = {}
        self._turn = 0

    async def sample(self, request: SampleRequest) -> Sample:
        replica = self._running[request.id] = self._choose(request)
        self._loads[replica] += 1
        try:
            return await self._engines[replica].sample(request)
        finally:
            self._loads[replica] -= 1
            del self._running[request.id]

    async def cancel(self, request_id: str) -> None:
        if request_id in self._running:
            await self._engines[self._running[request_id]].cancel(request_id)

    def _choose(self, request: SampleRequest) -> int:
        rollout, group, loads = (request.group, request.rollout), (request.group, ""), self._loads
        if (home := self._homes.get(rollout)) is None:
            home = self._homes.get(group)
            if home is None or loads[home] > SLACK * min(loads) + MARGIN:
                # Ties go round in turn: between its calls, a rollout is no load.
                home = self._turn = min(range(len(loads)), key=lambda i: (loads[i], (i - self._turn - 1) % len(loads)))
            self._homes[rollout] = self._homes[group] = home
        return home
