"""The MCP server. A gateway does not say who is writing, so each user has a key, and a key is a user."""

import asyncio
import hmac
import subprocess
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import wraps
from typing import Annotated, Any, Literal

from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import AnyHttpUrl, Field

from actors.cluster import PACKAGES
from assistant.agent import Agent, Route
from assistant.questions import Questions
from assistant.settings import Offer, User
from trees.errors import BadInput, Failure

Work = Literal["task", "benchmark"]
WAIT_SECONDS = 20.0  # a gateway gives up on a tool after 30 or 60, so longer work is asked after
STOP_SECONDS = 30.0


def _explained(tool: Callable[..., Coroutine[Any, Any, str]]) -> Callable[..., Coroutine[Any, Any, str]]:
    """The library tells the client the text of a `ToolError` only."""

    @wraps(tool)
    async def call(**arguments: Any) -> str:
        try:
            return await tool(**arguments)
        except (BadInput, Failure) as error:
            raise ToolError(str(error)) from error

    return call


class Desk:
    """One user's work: their latest task and their latest benchmark."""

    def __init__(self, user: User, questions: Questions) -> None:
        self.user, self.questions = user, questions
        self.jobs: dict[Work, asyncio.Task[str]] = {}

    async def start(self, work: Work, job: Callable[[], Coroutine[Any, Any, str]]) -> str:
        if work in self.jobs and not self.jobs[work].done():
            raise BadInput(f"this user's last {work} has not ended, so this one was not started. Call `progress`")
        self.jobs[work] = asyncio.create_task(job())
        return await self.progress(work)

    async def progress(self, work: Work) -> str:
        if not (job := self.jobs.get(work)):
            raise BadInput(f"this user has started no {work}")
        waiting = self.questions.waiting if work == "task" else asyncio.Event()
        asked = asyncio.create_task(waiting.wait())
        try:
            await asyncio.wait([job, asked], timeout=WAIT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        finally:
            asked.cancel()
        if job.done():
            return job.result()
        if waiting.is_set():
            return "Waiting: the user has been sent a question, with codes. Ask them for one, and pass it to `reply`."
        return f"The {work} is still running. Call `progress`."


class Assistant:
    def __init__(self, offer: Offer, agent: Agent) -> None:
        self._offer, self._agent, self._benchmarking = offer, agent, asyncio.Lock()
        self._desks = {user.name: Desk(user, Questions(user, offer.folder)) for user in offer.users}

    def app(self) -> Any:
        auth = AuthSettings(issuer_url=AnyHttpUrl("http://127.0.0.1"), resource_server_url=None)  # no OAuth is offered
        server = MCPServer("arborl", token_verifier=self, auth=auth, log_level="ERROR")
        for tool in (self.do_task, self.reply, self.progress):
            server.add_tool(_explained(tool), structured_output=False)
        if names := ", ".join(self._offer.benchmarks):
            description = f"Run a GUI grounding benchmark, and get its table. There are: {names}."
            server.add_tool(_explained(self.run_benchmark), description=description, structured_output=False)
        return server.streamable_http_app(stateless_http=True, json_response=True)

    async def verify_token(self, token: str) -> AccessToken | None:
        users = (user for user in self._offer.users if hmac.compare_digest(ascii(token), ascii(user.key)))
        return next((AccessToken(token=token, client_id=user.name, scopes=[]) for user in users), None)

    async def do_task(
        self, context: Context, request: Annotated[str, Field(pattern=r"\S", max_length=8000)], route: Route = "auto"
    ) -> str:
        """Have the agent do what the user asks: by the command line where it can, and else on their screen."""
        desk = self._desk(context)
        return await desk.start("task", lambda: self._agent.do(desk.user, desk.questions, request, route))

    async def reply(self, context: Context, code: str) -> str:
        """Pass on a code that the user has just written. It allows or refuses an action, or judges a finished task."""
        desk = self._desk(context)
        was_waiting, said = desk.questions.waiting.is_set(), desk.questions.answer(code)
        return f"{said}\n{await desk.progress('task')}" if was_waiting else said

    async def progress(self, context: Context, of: Work = "task") -> str:
        """Wait a little for the user's latest task or benchmark, and say how it stands."""
        return await self._desk(context).progress(of)

    async def run_benchmark(self, context: Context, name: str) -> str:
        known = {known.lower(): arguments for known, arguments in self._offer.benchmarks.items()}
        if not (arguments := known.get(name.strip().lower())):
            raise BadInput(f"there is no such benchmark here. There are: {', '.join(self._offer.benchmarks)}")
        return await self._desk(context).start("benchmark", lambda: self._ground(arguments))

    async def close(self) -> None:
        jobs = [job for desk in self._desks.values() for job in desk.jobs.values()]
        for job in jobs:
            job.cancel()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*jobs, return_exceptions=True), STOP_SECONDS)

    def _desk(self, context: Context) -> Desk:
        assert context.request_context.request
        return self._desks[context.request_context.request.user.username]

    async def _ground(self, arguments: list[str]) -> str:
        """In a process of its own: starting Ray changes a process's folder and environment, and cannot be cancelled."""
        command = [sys.executable, str(PACKAGES / "launch.py"), "ground", *arguments]
        async with self._benchmarking:
            pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = await asyncio.create_subprocess_exec(*command, cwd=self._offer.folder, **pipes)
            try:
                table, said = (output.decode(errors="replace") for output in await process.communicate())
            finally:
                if process.returncode is None:
                    process.kill()  # its Ray goes with it, and the replies so far are saved
        if process.returncode:
            raise Failure(said.rpartition("arborl: ")[2][-8000:].strip() or "the benchmark was killed")
        return table.strip()
