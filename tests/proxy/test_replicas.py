import asyncio
from collections import Counter

from proxy.engine import SampleRequest
from proxy.replicas import Replicas
from trees.records import as_tokens


class Engine:
    def __init__(self, number, gate):
        self.number, self.gate, self.cancelled = number, gate, []

    async def sample(self, request):
        await self.gate.wait()
        return self.number

    async def cancel(self, request_id):
        self.cancelled.append(request_id)


async def homes(replicas, gate, names):
    gate.clear()
    requests = [SampleRequest(f"{g} {r}", as_tokens([1]), 1, 1.0, 0, group=f"g{g}", rollout=f"r{r}") for g, r in names]
    calls = [asyncio.create_task(replicas.sample(request)) for request in requests]
    await asyncio.sleep(0)
    await replicas.cancel(requests[-1].id)
    gate.set()
    return dict(zip(names, await asyncio.gather(*calls), strict=True))


async def test_groups_stay_together_until_load_forbids_and_a_rollout_never_moves():
    gate = asyncio.Event()
    engines = [Engine(number, gate) for number in range(4)]
    replicas = Replicas(engines)
    even = await homes(replicas, gate, [(group, rollout) for group in range(16) for rollout in range(8)])
    assert len({(group, home) for (group, _), home in even.items()}) == 16 and set(Counter(even.values()).values()) == {
        32
    }
    assert engines[even[15, 7]].cancelled == ["15 7"]
    huge = await homes(replicas, gate, [(99, rollout) for rollout in range(100)])
    assert max(Counter(huge.values()).values()) < 40
    assert await homes(replicas, gate, [*reversed(huge), *even]) == huge | even
