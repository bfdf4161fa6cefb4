"""Rollouts, spread over the nodes. Each node has a station: its own sandbox, proxy, reward and assembler actors."""

import asyncio
import heapq
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import ray
from ray.autoscaler.sdk import request_resources

from actors.devices import DevicePool
from actors.messages import Assignment, Handle, Lost, Summary
from actors.placement import MOST_FAULTS, RESOURCE, Station, choose, in_use, wanted_nodes
from actors.proxy import ProxyActor
from actors.rollout import RewardActor, SandboxActor, TreeAssembler
from campaign.devices import devices_of
from campaign.ledger import Ledger
from campaign.plan import Plan
from campaign.progress import Progress
from campaign.setup import Setup
from sandboxes.contexts import archive_of
from sandboxes.job import Image
from trees.errors import BadInput, Failure
from trees.wire import unpack

POLL_SECONDS = 2.0
MOST_LOSSES = 30  # of one rollout. It may be what kills its actors


class Stations:
    def __init__(
        self, plan: Plan, setup: Setup, spawn: Callable[..., Handle], engines: Sequence[Handle], progress: Progress
    ) -> None:
        self._plan, self._setup, self._spawn, self._engines, self._progress = plan, setup, spawn, engines, progress
        self._here, self._ledger = ray.get_runtime_context().get_node_id(), Ledger(setup.settings.run_dir)
        self.assembler = spawn(TreeAssembler, node=self._here)  # it makes the batches too
        self._devices = spawn(DevicePool, node=self._here) if devices_of(setup.settings) else None
        self.limit = 0  # on all stations together. The engines' caches set it, once they have started
        self._stations: dict[str, Station] = {}
        self._line: list[tuple[int, int, Image | None, asyncio.Future[Station]]] = []
        self._arrivals = count()

    async def run(self) -> None:
        """An autoscaler is asked for sandbox nodes, and devices are kept, for as long as this runs."""
        if nodes := self._setup.settings.sandbox.nodes:
            request_resources(bundles=[{RESOURCE: 1}] * nodes)
        try:
            if self._devices:
                await self._devices.ask("start")
            await self._follow_nodes()
        finally:
            if nodes:
                request_resources(bundles=[])
            if self._devices:
                await self._devices.ask("close")

    async def _follow_nodes(self) -> None:
        async with asyncio.TaskGroup() as keepers:
            keeping, late = dict[str, asyncio.Task[None]](), False
            while True:
                nodes = {node["NodeID"]: node for node in await asyncio.to_thread(ray.nodes) if node["Alive"]}
                resources = {name: node["Resources"] for name, node in nodes.items()}
                wanted = wanted_nodes(resources, autoscaled=bool(self._setup.settings.sandbox.nodes))
                for name in set(keeping) - set(nodes):
                    keeping.pop(name).cancel()
                    self._stations.pop(name)
                    self._progress.say(f"a node has gone. Its rollouts start again on the {len(wanted)} left")
                for name in set(wanted) - set(keeping):
                    self._stations[name] = self._open(name, nodes[name]["NodeManagerAddress"])
                    keeping[name] = keepers.create_task(self._keep(self._stations[name], late))
                for name, station in self._stations.items():
                    station.wanted = name in wanted  # if not, it finishes its rollouts and is given no more
                self._admit()
                late = late or bool(keeping)
                await asyncio.sleep(POLL_SECONDS)

    def set_limit(self, limit: int) -> None:
        self.limit = limit
        self._admit()

    async def roll_out(self, assignment: Assignment) -> Summary:
        """It is in the ledger when this returns. If its sandbox is lost, it starts again under the same name."""
        for _ in range(MOST_LOSSES):
            asked, station = time.monotonic(), await self._enter(assignment)
            queued = time.monotonic() - asked
            try:
                summary = await self._run_on(station, assignment)
                station.ended(fault=summary.outcome == "fault")
                if station.faults == MOST_FAULTS and self._progress.nodes > 1:
                    self._progress.say(f"{station.sandbox.name} rests after {MOST_FAULTS} faults: {summary.detail}")
                return replace(summary, queued=queued)
            except Lost as error:
                lost = error
                await asyncio.sleep(POLL_SECONDS)  # for its node to be found dead, or its actor to be restarted
            finally:
                station.busy -= 1
                self._admit()
            if rollout := await asyncio.to_thread(self._ledger.find_rollout, assignment.id):  # only the answer was lost
                return Summary.of(rollout)
        raise Failure(f"{assignment.id} lost its actors {MOST_LOSSES} times. Is memory short? {lost}")

    def prefetch(self, assignments: Sequence[Assignment]) -> None:
        """Start on the images that these will need, each on one node. Its group will then go there."""
        stations = in_use(self._stations.values())
        for image in dict.fromkeys(filter(None, map(_image, assignments))) if stations else ():
            if not any(image in station.images for station in stations):
                self._bring(min(stations, key=lambda station: len(station.images) / station.slots), image)

    def _open(self, node: str, address: str) -> Station:
        place: Any = {"node": node, "suffix": "" if node == self._here else f"@{address}-{node[:4]}"}
        reward = self._spawn(RewardActor, **place)
        proxy = self._spawn(ProxyActor, self._engines, reward, **place)
        assembler = self.assembler if node == self._here else self._spawn(TreeAssembler, **place)
        return Station(node, proxy, self._spawn(SandboxActor, proxy, self._devices, **place), reward, assembler)

    async def _keep(self, station: Station, late: bool) -> None:
        """Start the station, and say when an actor dies. Ray restarts it, and it takes up its own work."""

        async def watch(handle: Handle) -> None:
            while True:
                await handle.ask("start")
                self._progress.say(f"{await handle.death()}, and is being restarted")

        plan = self._plan
        try:
            needs = plan.needs_images(), tuple(plan.installs()), tuple(plan.harnesses)
            station.slots, *_ = await asyncio.gather(station.sandbox.ask("prepare", *needs), station.proxy.ask("start"))
            self._admit()
            await asyncio.gather(*map(watch, station.handles))
        except Lost:  # for good: its node has gone
            station.slots = 0
        except (BadInput, Failure) as error:
            if not late:
                raise
            station.slots = 0
            self._progress.say(f"a node that has joined is left idle: {error}")

    async def _enter(self, assignment: Assignment) -> Station:
        """Earlier updates go first, so a rollout that starts again does not wait behind later ones."""
        turn: asyncio.Future[Station] = asyncio.get_running_loop().create_future()
        order = assignment.step + (assignment.split == "eval")
        heapq.heappush(self._line, (order, next(self._arrivals), _image(assignment), turn))
        self._admit()
        while not (await asyncio.wait([turn], timeout=self._setup.settings.patience))[0]:
            if not in_use(self._stations.values()):
                raise Failure(f"waited {self._setup.settings.patience:g} s for a node that can run sandboxes")
        return turn.result()

    def _admit(self) -> None:
        stations = self._stations.values()
        while self._line and sum(s.busy for s in stations) < self.limit:
            *_, image, turn = self._line[0]
            if not (station := choose(stations, image)):
                break
            heapq.heappop(self._line)
            station.busy += 1
            if image:
                self._bring(station, image)
            turn.set_result(station)
        self._progress.running, self._progress.queued = sum(s.busy for s in stations), len(self._line)
        self._progress.nodes = len(in_use(stations))

    def _bring(self, station: Station, image: Image) -> None:
        """A Dockerfile's folder is on the coordinator's node, so any other is sent a copy."""

        async def bring() -> None:
            remote = image.context and station.node != self._here
            archive = await asyncio.to_thread(archive_of, image.context) if remote else b""
            with suppress(Lost):
                await station.sandbox.ask("fetch", image, archive)

        if image not in station.images:
            station.images[image] = asyncio.create_task(bring())

    async def _run_on(self, station: Station, assignment: Assignment) -> Summary:
        if image := _image(assignment):
            await asyncio.shield(station.images[image])
        name, verifier = assignment.id, assignment.task.verifier
        episode, workspace = station.sandbox.once.send("run", assignment, results=2)
        score = station.reward.send("score", assignment, episode, workspace)
        summary = station.assembler.send("assemble", assignment, episode, score)
        verifying = verifier.time_limit(self._setup.settings.sandbox) if verifier else 0
        return unpack(await station.sandbox.wait(f"run({name})", summary, assignment.timeout + 3 * verifying))


def _image(assignment: Assignment) -> Image | None:
    return assignment.harness.image or assignment.task.place.image
