"""A sandbox task as a world: its one tool is a shell, and its state is the workspace."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from grading.verifier import Score
from proxy.chat import Tool, function_tool
from sandboxes.inside.shell_agent import COMMAND_SECONDS, OUTPUT_BYTES, result_text
from sandboxes.job import Finished, Job, SandboxFault
from sandboxes.sandbox import Sandbox
from worlds.toolbox import Toolbox
from worlds.world import Action, Observation, Replayed, Transition, WorldFault

BASH = "bash"
_SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
_TOOLBOX = Toolbox([function_tool(BASH, "Run a command in the workspace.", _SCHEMA)])


class WorkspaceWorld(Replayed):
    """Each command runs in a new sandbox, so it finds the files of those before, and none of their processes."""

    def __init__(self, sandbox: Sandbox, job: Job, score: Callable[[bytes], Awaitable[Score]]) -> None:
        self._sandbox, self._job, self._score, self._workspace = sandbox, job, score, b""

    def tools(self) -> list[Tool]:
        return _TOOLBOX.tools

    async def begin(self, seed: int) -> Observation:
        await self.close()
        return Observation()

    async def act(self, action: Action) -> Transition:
        if objection := _TOOLBOX.objection(action):
            return Transition.refusal(objection)
        finished = await self._run(action.arguments["command"].replace("\0", "")[:100_000])
        status = 124 if finished.exit_code is None else finished.exit_code
        return Transition(Observation(result_text(finished.output.encode()[: OUTPUT_BYTES + 1], status)))

    async def observe(self) -> Observation:
        """A workspace shows nothing unasked."""
        return Observation()

    async def evaluate(self) -> float:
        if not self._workspace:
            await self._run("true")
        if (score := await self._score(self._workspace)).reward is None:
            raise WorldFault(f"the scorer failed: {score.output[-300:]}")
        return score.reward

    def hand_over(self) -> Job:
        """The task's job, starting from the workspace as it now is. That is then the caller's to discard."""
        job, self._workspace = self._next_job(), b""
        return job

    async def close(self) -> None:
        await self._sandbox.discard(self._job.place, self.hand_over().workspace)

    def _next_job(self) -> Job:
        return replace(self._job, workspace=self._workspace, files={}) if self._workspace else self._job

    async def _run(self, command: str) -> Finished:
        try:
            finished = await self._sandbox.run(replace(self._next_job(), command=command, timeout=COMMAND_SECONDS))
        except SandboxFault as fault:
            raise WorldFault(str(fault)) from fault
        self._workspace = finished.workspace or self._workspace
        return finished
