"""Sandboxes made by Docker. The supervisor is an exec, on a Python that we mount, so an image needs only bash and tar.

A container's main process reads its standard input, which we hold. However we end, it then ends too,
and Docker removes the container.
"""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import docker
from docker.errors import DockerException
from docker.types import LogConfig, Mount
from docker.utils import version_lt

from sandboxes import installs
from sandboxes.backend import ENV, PROGRAMS, SUPERVISOR, Limits, Started, memory_folders, programs
from sandboxes.images import Images
from sandboxes.job import Image, Job, SandboxFault, WorkspaceGone
from sandboxes.settings import SandboxSettings
from sandboxes.supervision import Line

RUNTIME = installs.Install("python", ("python 3.15.*",))
LABEL = "arborl.run"
NEWEST_API = "1.52"  # the SDK would take the engine's newest, but what we read of `df` is deprecated after this
SUPERVISOR_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID"]
READY = b"arborl is ready"
ENTRYPOINT_SECONDS = 30  # for an image's entrypoint to start its services and hand over to us
DISK_POLL_SECONDS = 5.0


class Docker:
    def __init__(self, settings: SandboxSettings, label: str) -> None:
        try:
            connect = partial(docker.from_env, timeout=300, max_pool_size=64)
            self._client = connect()
            if version_lt(NEWEST_API, self._client.api.api_version):
                self._client = connect(version=NEWEST_API)
            self._cpus = self._client.info()["NCPU"]
        except (DockerException, OSError) as error:
            raise SandboxFault(
                f"no Docker engine answers at {os.environ.get('DOCKER_HOST', 'its usual socket')}. Start one"
            ) from error
        if self._client.api.base_url.startswith(("https:", "http+docker://ssh")):  # `_streams` needs the bare socket
            raise SandboxFault("Docker must be on this machine, and reached with neither TLS nor SSH")
        self._api, self._settings, self._label = self._client.api, settings, label
        self.images = Images(self._client, settings.image_gb * 1e9, label)
        self._holding: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def start(self, job: Job, limits: Limits) -> AsyncIterator[Started]:
        place, kept, over_disk = job.place, False, asyncio.Event()
        inherited = place.whole and bool(job.workspace)
        if inherited and not await self._is_running(job.workspace.decode()):
            raise WorkspaceGone("the rollout's container went before it was graded")
        container = job.workspace.decode() if inherited else await self._create(job, limits)
        tasks, errors = list[asyncio.Task[None]](), bytearray()

        def note(data: bytes) -> None:
            errors.extend(data[: 2000 - len(errors)])

        def keep() -> bytes:
            nonlocal kept
            kept = True
            return container.encode()

        async def blame() -> str | None:
            """Only root in a container of its own can end the supervisor, or any process by using up the memory."""
            if over_disk.is_set():
                return "disk"
            return "sandbox" if await self._is_running(container) or (place.whole and await self._answers()) else None

        try:
            config = (await _call(self._api.inspect_container, container))["Config"]
            argv = [f"{RUNTIME.mount}/bin/python3", *SUPERVISOR]
            execution = await _call(self._api.exec_create, container, argv, stdin=True, user="0", workdir="/")
            raw, writer = await _streams(await _call(self._api.exec_start, execution, socket=True))
            line = Line(asyncio.StreamReader(), writer)
            tasks.append(asyncio.create_task(_demultiplex(raw, line.reader.feed_data, note)))
            _when_done(tasks[0], line.reader.feed_eof, writer.close)
            orders: dict[str, Any] = {"user": "1000:1000", "env": ENV, "processes": 0}
            if place.whole:
                workdir = place.workdir or config["WorkingDir"] or "/"
                orders |= {"user": place.user or config["User"] or "0", "env": {}, "workdir": workdir}
                tasks.append(asyncio.create_task(self._watch_disk(container, limits.disk, over_disk)))
            yield Started(line, orders, lambda: errors.decode(errors="replace"), blame, keep)
        finally:
            for task in tasks:
                task.cancel()
            if not kept and not inherited:
                await asyncio.shield(self.remove(container))

    async def remove(self, container: str) -> None:
        with suppress(SandboxFault):  # it is already going
            await _call(self._api.remove_container, container, force=True, v=True)

    async def sweep(self) -> None:
        """Remove what an earlier start of this run left: containers whose entrypoint never read its input."""
        for container in await _call(self._api.containers, all=True, filters={"label": f"{LABEL}={self._label}"}):
            await self.remove(container["Id"])

    async def _create(self, job: Job, limits: Limits) -> str:
        place = job.place
        image = await self.images.ensure(place.image or Image(self._settings.image))
        folders = {PROGRAMS: programs()} | {install.mount: install.folder for install in (RUNTIME, *job.installs)}
        memory = limits.memory + (64 << 20) + (0 if place.whole else 2 * limits.disk)
        host: dict[str, Any] = {
            "mounts": [Mount(target, str(source), "bind", read_only=True) for target, source in folders.items()],
            "network_mode": "none",
            "mem_limit": memory,
            "memswap_limit": memory,
            "pids_limit": limits.processes,
            "nano_cpus": int(1e9 * min(place.cpus or 0, self._cpus)),
            "auto_remove": True,
            "init": True,
            "log_config": LogConfig(type="none"),
            "cap_drop": ["NET_RAW", "MKNOD"],
        }
        hold = ["/bin/sh", "-c", f"echo {READY.decode()}; exec cat"]
        options: dict[str, Any] = {"command": hold}
        if not place.whole:  # as under bubblewrap: a plain user, and only a few folders to write in
            sized = dict.fromkeys(memory_folders(job), f"size={limits.disk},exec,uid=1000,gid=1000,mode=755")
            host |= {"read_only": True, "tmpfs": sized, "cap_drop": ["ALL"], "cap_add": SUPERVISOR_CAPABILITIES}
            host |= {"security_opt": ["no-new-privileges"]}
            options = {"entrypoint": hold, "command": [], "user": "0", "working_dir": "/"}
        options |= {"hostname": "sandbox", "stdin_open": True, "labels": {LABEL: self._label}}
        # Left to itself, the SDK hands every container the proxies of the user's configuration, with their passwords.
        options |= {"use_config_proxy": False, "host_config": self._api.create_host_config(**host)}
        container = (await _call(self._api.create_container, image, **options))["Id"]
        try:
            await self._start_and_hold(container)
        except BaseException:
            await asyncio.shield(self.remove(container))
            raise
        return container

    async def _start_and_hold(self, container: str) -> None:
        streams = {"stdin": 1, "stdout": 1, "stream": 1}
        reader, writer = await _streams(await _call(self._api.attach_socket, container, streams))
        ready = asyncio.Event()
        holding = asyncio.create_task(_demultiplex(reader, lambda data: ready.set() if READY in data else None, len))
        self._holding.add(holding)
        _when_done(holding, partial(self._holding.discard, holding), writer.close, ready.set)
        await _call(self._api.start, container)
        with suppress(TimeoutError):
            await asyncio.wait_for(ready.wait(), ENTRYPOINT_SECONDS)

    async def _watch_disk(self, container: str, limit: int, over: asyncio.Event) -> None:
        """Docker can cap a container's own layer only on some file systems, so it is measured."""
        while not over.is_set():
            await asyncio.sleep(DISK_POLL_SECONDS)
            with suppress(SandboxFault):
                found = await _call(self._api.containers, size=True, filters={"id": container})
                if any(entry.get("SizeRw", 0) > limit for entry in found):
                    over.set()
                    await self.remove(container)

    async def _is_running(self, container: str) -> bool:
        with suppress(SandboxFault):
            return (await _call(self._api.inspect_container, container))["State"]["Running"]
        return False

    async def _answers(self) -> bool:
        with suppress(SandboxFault):
            return await _call(self._api.ping)
        return False


def _when_done(task: asyncio.Task[None], *actions: Callable[[], None]) -> None:
    task.add_done_callback(lambda _: [action() for action in actions])


async def _call(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return await asyncio.to_thread(function, *arguments, **options)
    except (DockerException, OSError) as error:
        raise SandboxFault(f"Docker failed: {error}") from error


async def _streams(connection: Any) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Take a connection over from the SDK."""
    ours = socket.socket(fileno=socket.dup(connection.fileno()))
    connection._response.close()
    return await asyncio.open_connection(sock=ours)


async def _demultiplex(
    reader: asyncio.StreamReader, stdout: Callable[[bytes], object], stderr: Callable[[bytes], object]
) -> None:
    """Docker sends both streams on one connection, each piece behind its stream's number and its length."""
    with suppress(EOFError, OSError):
        while header := await reader.readexactly(8):
            (stderr if header[0] == 2 else stdout)(await reader.readexactly(int.from_bytes(header[4:])))
