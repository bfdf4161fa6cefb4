"""A device as a world, which outlives the device: a spare replays the episode and takes over."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from proxy.chat import Tool
from trees.errors import BadInput
from worlds.devices.actions import ENDINGS, ActionSpace
from worlds.devices.device import DeviceFault, Effect
from worlds.devices.kinds import DEVICES
from worlds.devices.lease import Held, Lender
from worlds.devices.screens import Screen
from worlds.devices.settings import DeviceSettings, DeviceTask
from worlds.world import ERROR, Action, Observation, Provoked, Replayed, Transition, WorldFault

SPARES_TRIED = 3  # for one step


class DeviceWorld(Replayed):
    _screen: Screen
    _space: ActionSpace

    def __init__(self, lender: Lender, settings: DeviceSettings, task: DeviceTask) -> None:
        self._lender, self._settings, self._task, kind = lender, settings, task, DEVICES[settings.kind]
        if objection := kind.objection(settings, task):
            raise BadInput(objection)
        self._names = settings.actions or kind.ACTIONS
        self._settle = kind.SETTLE if settings.settle is None else settings.settle
        self._replays = kind.RESETS if settings.replay is None else settings.replay
        self._held: Held | None = None
        self._applied: list[Action] = []  # in pixels
        self._goal, self._done = "", False
        self._in_step = False  # it stays set if a step fails or is cut short
        self.rescues = 0

    def tools(self) -> list[Tool]:
        return self._space.tools()

    async def begin(self, seed: int) -> Observation:
        await self.close()
        self._applied, self._done, self._in_step = [], False, False
        for tried in range(SPARES_TRIED + 1):
            try:
                self._goal, screen = await self._start(await self._take(spare=bool(tried)))
                break
            except DeviceFault:
                if tried == SPARES_TRIED:
                    raise
        self._show(screen)
        return self._observation(self._goal)

    async def act(self, action: Action) -> Transition:
        if objection := "the task is over" if self._done else self._space.objection(action):
            return Transition(self._observation(ERROR + objection), done=self._done, invalid=True)
        if self._in_step:
            raise WorldFault("an earlier step did not finish, so nobody knows where the device is")
        self._in_step, action = True, self._space.in_pixels(action)
        blames = action.name != "ask_user"  # a model on another server answers that
        effect, screen = await self._surviving(partial(self._apply, action), self._replays, blames)
        self._show(screen)
        self._applied.append(action)
        self._in_step, self._done = False, effect.done or action.name in ENDINGS
        return Transition(self._observation(ERROR * effect.refused + effect.said), self._done, effect.refused)

    async def evaluate(self) -> float:
        # If time ran out in a step on a device that has failed, the agent is not to blame for it.
        may_replay, seconds = self._replays and not self._in_step, self._settings.start_timeout
        return await self._surviving(lambda held: held.call(lambda device: device.score(), seconds), may_replay)

    async def close(self) -> None:
        held, self._held = self._held, None
        if held:
            await held.release()

    async def _surviving[T](self, work: Callable[[Held], Awaitable[T]], may_replay: bool, blames: bool = False) -> T:
        """If it `blames`, work that fails on every spare, each after a sound replay, is itself the cause."""
        if not self._held:
            raise WorldFault("the device was lost, and no spare took its place")
        try:
            return await work(self._held)
        except DeviceFault as fault:
            if not may_replay:
                raise
            first, replays = fault, 0
        for _ in range(SPARES_TRIED):
            try:
                await self._replay(held := await self._take(spare=True), first)
                replays += 1
                result = await work(held)
            except DeviceFault:
                continue
            except BaseException:  # a spare that is half way through must not be scored
                await self.close()
                raise
            self.rescues += 1
            return result
        ending = Provoked if blames and replays == SPARES_TRIED else WorldFault
        raise ending(f"{first}; {SPARES_TRIED} spares failed too")

    async def _take(self, spare: bool) -> Held:
        await self.close()
        self._held = Held(self._lender, await self._lender.acquire(spare), self._settings)
        return self._held

    async def _replay(self, held: Held, cause: DeviceFault) -> None:
        goal, screen = await self._start(held)
        for action in self._applied:
            _, screen = await self._apply(action, held)
        if goal != self._goal or not await asyncio.to_thread(screen.matches, self._screen):
            raise WorldFault(f"{cause}; a spare replayed {len(self._applied)} steps, and showed another screen")

    async def _start(self, held: Held) -> tuple[str, Screen]:
        goal = await held.call(lambda device: device.start(self._task, self.seed), self._settings.start_timeout)
        return goal, await self._look(held)

    async def _apply(self, action: Action, held: Held) -> tuple[Effect, Screen]:
        return await held.call(lambda device: device.act(action)), await self._look(held)

    async def _look(self, held: Held) -> Screen:
        await asyncio.sleep(self._settle)
        return await held.call(lambda device: device.look())

    def _show(self, screen: Screen) -> None:
        """Its size changes when a phone is turned on its side."""
        self._screen, self._space = screen, ActionSpace(self._names, screen.size, self._settings.grid)

    def _observation(self, text: str) -> Observation:
        return Observation(text, self._screen.png, self._screen.structure)
