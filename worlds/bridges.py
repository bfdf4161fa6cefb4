"""Existing environments as worlds. A bridge is a short, ordinary class, and Gymnasium's is the model for users' own."""

import asyncio
import importlib
import inspect
import math
import sys
import threading
from collections.abc import Awaitable, Callable
from copy import deepcopy
from functools import cache, partial
from types import ModuleType
from typing import Any

from proxy.chat import Tool, function_tool
from trees.lineage import digest
from worlds.toolbox import Toolbox
from worlds.world import ERROR, OVER, Action, Observation, Provoked, Replayed, Transition, WorldFault, closing

CALL_SECONDS = 600.0
_RESETTING = threading.Lock()  # many environments seed the global generator


class Gymnasium:
    """`env` is a registered id, `module:id` if a module registers it, or `module:Class`."""

    def __init__(self, env: str, **options: Any) -> None:
        import gymnasium

        module, _, name = env.rpartition(":")
        kind = getattr(importlib.import_module(module), name, None) if module else None
        # A stage's actions must not use up the agent's steps, so we count those ourselves.
        self.env: Any = kind(**options) if kind else gymnasium.make(env, max_episode_steps=-1, **options)
        space: Any = getattr(self.env, "action_space", None)
        argument: dict[str, Any] = {"type": "string"}
        if isinstance(space, gymnasium.spaces.Discrete):
            argument = {"enum": list(range(space.start, space.start + space.n))}
        schema = {"type": "object", "properties": {"action": argument}, "required": ["action"]}
        self.tools = [{"name": "act", "description": "Take one action.", "parameters": schema}]

    def reset(self, seed: int) -> str:
        self.total = 0.0
        return str(self.env.reset(seed=seed)[0])

    def step(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        observation, reward, terminated, truncated, _ = self.env.step(arguments["action"])
        self.total += float(reward)
        return str(observation), terminated or truncated

    def evaluate(self) -> float:
        return self.total

    def close(self) -> None:
        self.env.close()


@cache
def users_class(source: bytes, name: str) -> Any:
    module = ModuleType(f"bridge_{digest(source.decode('latin-1'))}")
    sys.modules[module.__name__] = module
    exec(compile(source, "bridge", "exec"), vars(module))
    return getattr(module, name)


class BridgeFailed(WorldFault):
    """It raised or hung, and nobody knows yet who is to blame."""


class Bridged(Replayed):
    """A bridge's methods may block, or be coroutines. One that raises `WorldFault` itself never blames the agent."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make, self._toolbox = make, Toolbox([])
        self._bridge: Any = None

    def tools(self) -> list[Tool]:
        return self._toolbox.tools

    async def begin(self, seed: int) -> Observation:
        self._bridge, self._done = self._bridge or await _call("its class", self._make), False
        reset = self._bridge.reset
        text = await _call("reset", reset if inspect.iscoroutinefunction(reset) else partial(_alone, reset), seed)
        self._toolbox = await _call("tools", _toolbox_of, self._bridge)
        return Observation(str(text))

    async def act(self, action: Action) -> Transition:
        return await self._blaming(lambda world: world._act(action))

    async def evaluate(self) -> float:
        return await self._blaming(Bridged._score, control=Bridged._score)

    async def close(self) -> None:
        if hasattr(self._bridge, "close"):
            await _call("close", self._bridge.close)

    async def _blaming[T](
        self, work: Callable[["Bridged"], Awaitable[T]], control: Callable[["Bridged"], Awaitable[T]] | None = None
    ) -> T:
        """A failure is the agent's doing if a new bridge passes the `control` untouched, replays, and fails again."""
        try:
            return await work(self)
        except BridgeFailed as failure:
            async with closing(twin := Bridged(self._make)):
                await twin.reset(self.seed)
                if control:
                    await control(twin)
                    await twin.reset(self.seed)
                for action in self.actions:
                    await twin._act(action)
                try:
                    await work(twin)
                except BridgeFailed:
                    raise Provoked(str(failure)) from failure
            raise

    async def _act(self, action: Action) -> Transition:
        if self._done:
            return Transition(Observation(ERROR + OVER), done=True)
        if objection := self._toolbox.objection(action):
            return Transition.refusal(objection)
        result = await _call("step", self._bridge.step, action.name, deepcopy(action.arguments))
        text, self._done = result if isinstance(result, tuple) and len(result) == 2 else (result, False)
        return Transition(Observation(str(text)), bool(self._done))

    async def _score(self) -> float:
        score = await _call("evaluate", self._bridge.evaluate)
        if isinstance(score, str) or not hasattr(score, "__float__") or not math.isfinite(score):
            raise BridgeFailed(f"the bridge's evaluate gave {score!r:.60}, which is no finite number")
        return float(score)


def _toolbox_of(bridge: Any) -> Toolbox:
    functions = (tool.get("function", tool) for tool in bridge.tools)
    return Toolbox(function_tool(one["name"], one.get("description"), one.get("parameters")) for one in functions)


def _alone(reset: Callable[[int], Any], seed: int) -> Any:
    with _RESETTING:
        return reset(seed)


async def _call(what: str, function: Callable[..., Any], *arguments: object) -> Any:
    def blocking() -> Any:
        try:
            return function(*arguments)
        except StopIteration as error:  # no future can hold it, so the wait would never end
            raise RuntimeError(repr(error)) from error

    try:
        async with asyncio.timeout(CALL_SECONDS) as deadline:
            return await (
                function(*arguments) if inspect.iscoroutinefunction(function) else asyncio.to_thread(blocking)
            )
    except WorldFault:
        raise
    except (Exception, SystemExit) as error:  # it is the user's code
        if deadline.expired():
            raise BridgeFailed(f"waited {CALL_SECONDS:g} s for {what} of the bridge") from None
        raise BridgeFailed(f"{what} of the bridge failed: {type(error).__name__}: {error}") from error
