"""Run jobs in isolation: under bubblewrap, or under Docker when a job needs an image or bubblewrap cannot run."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING

from sandboxes import bubblewrap
from sandboxes.backend import Limits, memory_folders
from sandboxes.egress import Egress
from sandboxes.inside.frames import ARCHIVE, STDERR, STDOUT
from sandboxes.installs import Install, ensure
from sandboxes.job import ENV_FILE, HOME, PYTHON, SUPPORT, Finished, Job, Place, SandboxFault
from sandboxes.settings import SandboxSettings
from sandboxes.supervision import PATIENCE, supervise
from trees.errors import BadInput, Failure
from trees.machine import cores
from trees.redaction import redact

if TYPE_CHECKING:
    from sandboxes.containers import Docker

START_SECONDS = 10.0  # after which a harness that has not called the model holds no other back
HELP = """arborl runs agents only in sandboxes. It needs Linux with bubblewrap 0.8 or later, or a Docker engine.
  Debian, Ubuntu:  sudo apt-get install bubblewrap python3
  Fedora:          sudo dnf install bubblewrap python3
  Ubuntu 24.04 also needs an AppArmor profile that lets bwrap make user namespaces, or:
                   sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
  In a container:  start it with --privileged
  macOS:           start Docker Desktop"""


def granted_variables(settings: SandboxSettings) -> dict[str, str]:
    if missing := [name for name in settings.env if name not in os.environ]:
        raise BadInput(f"sandbox.env: {missing[0]} is not set in the environment")
    return {name: os.environ[name] for name in settings.env}


class Sandbox:
    """`label` marks this run's containers, and `never` holds the endpoints that no grant may open."""

    def __init__(
        self,
        settings: SandboxSettings,
        variables: Mapping[str, str] | None = None,
        label: str = "",
        never: Iterable[tuple[str, int]] = (),
    ) -> None:
        self.settings, self.variables = settings, dict(variables or {})
        self.label, self._never = label or f"process {os.getpid()}", list(never)
        self._slots: AbstractAsyncContextManager[object] = nullcontext()
        self._starting = asyncio.Semaphore(2 * max(2, cores()))

    def limit(self, jobs: int) -> None:
        """How many may run at once. Time spent waiting for a turn is not counted against a job."""
        self._slots = asyncio.Semaphore(jobs)

    @asynccontextmanager
    async def turn_to_start(self) -> AsyncIterator[Callable[[], None]]:
        """Wait until few harnesses are starting. Call what this gives once yours has started.

        Starting takes seconds of a core. A hundred at once would each take minutes, and run out of time for it.
        """
        await self._starting.acquire()
        with ExitStack() as turn:
            turn.callback(self._starting.release)
            turn.callback(asyncio.get_running_loop().call_later(START_SECONDS, turn.close).cancel)
            yield turn.close

    @cached_property
    def docker(self) -> "Docker":
        from sandboxes.containers import Docker

        return Docker(self.settings, self.label)

    async def require(self, images: bool = False, installs: Iterable[Install] = ()) -> None:
        """Settle on a backend that works, or say how to get one. Only then is anything downloaded."""
        faults = []
        for backend in ("bubblewrap", "docker") if self.settings.backend == "auto" else (self.settings.backend,):
            self.settings = self.settings.model_copy(update={"backend": backend})
            try:
                await self._try_backend()
                break
            except SandboxFault as fault:
                faults.append(str(fault))
        else:
            raise Failure("no sandbox works on this machine: " + "; ".join(faults) + f"\n{HELP}")
        if images:
            try:
                await self._prepare_docker()
            except SandboxFault as fault:
                raise Failure(f"a task or harness needs an image, and {fault}") from fault
        for install in installs:
            await asyncio.to_thread(ensure, install)

    async def run(self, job: Job) -> Finished:
        """By the time this returns or is cancelled, everything that the job started has been killed."""
        settings, place = self.settings, job.place
        start = self.docker.start if place.image or settings.backend == "docker" else bubblewrap.start
        limits = Limits(
            (place.memory_mb or settings.memory_mb) << 20, (place.disk_mb or settings.disk_mb) << 20, settings.processes
        )
        egress = Egress(job, self._never)
        async with self._slots, start(job, limits) as started:
            orders = self._orders(job, limits) | started.orders
            orders["env"] = orders["env"] | egress.env | dict(job.env)
            report = await supervise(started.line, job, orders, b"" if place.whole else job.workspace, egress.routes)
            if not report.started:
                raise SandboxFault(f"the sandbox did not start: {started.errors()[-500:].strip()}")
            if not report.ending:
                if not (limit := await started.blame()):
                    raise SandboxFault("the sandbox was killed from outside")
                return Finished(None, limit, "", started.errors(), b"")
            workspace = b"" if report.ending == "disk" else bytes(report.parts.get(ARCHIVE, b""))
            if place.whole and job.keep_workspace and started.keep:
                workspace = started.keep()
        stdout, stderr = (
            redact(bytes(report.parts.get(kind, b"")), self.variables).decode(errors="replace")
            for kind in (STDOUT, STDERR)
        )
        code, limit = (int(report.ending), "") if report.ending.isdigit() else (None, report.ending)
        return Finished(code, limit, stdout, stderr, workspace, tuple(egress.refused))

    async def discard(self, place: Place, workspace: bytes) -> None:
        if place.whole and workspace:
            await self.docker.remove(workspace.decode())

    def _orders(self, job: Job, limits: Limits) -> dict:
        place = job.place
        return {
            "command": job.command,
            "stdin": job.stdin,
            "path": job.path,
            "workdir": place.workdir,
            "whole": place.whole,
            "python": PYTHON,
            "env_file": ENV_FILE,
            "folders": [HOME, SUPPORT],
            "clear": (*job.clear, *([SUPPORT] if place.whole else [])),
            "files": dict(job.files),
            "leave_out": job.leave_out,
            "disarm": job.disarm,
            "archive_limit": 2 * limits.disk if job.keep_workspace and not place.whole else 0,
            "keep_services": place.whole
            and job.keep_workspace
            and (place.keep_services or self.settings.keep_services),
            "in_memory": [] if place.whole else memory_folders(job),
            "memory": limits.memory,
            "output": self.settings.output_mb << 20,
        }

    async def _try_backend(self) -> None:
        if self.settings.backend == "docker":
            await self._prepare_docker()
        elif sys.platform != "linux":
            raise SandboxFault("bubblewrap needs Linux")
        if (finished := await self.run(Job("true", PATIENCE, keep_workspace=True))).exit_code != 0:
            raise SandboxFault(f"a trial command {finished.ending}: {finished.output}")

    async def _prepare_docker(self) -> None:
        from sandboxes.containers import RUNTIME

        await self.docker.sweep()
        await asyncio.to_thread(ensure, RUNTIME)
