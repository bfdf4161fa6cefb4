"""What a sandbox is asked to run, and how that ended."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AfterValidator

from sandboxes.installs import Install
from trees.wire import record

SUPPORT = "/arborl"  # our own files in a sandbox
PYTHON = f"{SUPPORT}/python"  # whichever one the sandbox has for us
ENV_FILE = f"{SUPPORT}/env"  # the variables that the command began with
HOME = "/tmp/home"
PROXY_PORT, EGRESS_PORT, WORLD_PORT = 18787, 18788, 18789  # on the sandbox's own loopback


class SandboxFault(Exception):
    """The sandbox failed, and what ran in it is not to blame."""


class WorkspaceGone(SandboxFault):
    """A container went, with the process that held it, before it was graded."""


def inside_workspace(name: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]  # pathlib would be a third of loading tasks
    if name.startswith("/") or ".." in parts or not parts or "\0" in name or name.endswith("/"):
        raise ValueError(f"{name!r} is not the name of a file inside the workspace")
    if any(len(part.encode()) > 255 for part in parts):
        raise ValueError(f"{name[:40]!r}... is too long for a file name")
    return "/".join(parts)


def _runnable(command: str) -> str:
    if not command.strip() or "\0" in command or len(command.encode()) > 100_000:
        raise ValueError("a command must not be blank, hold a NUL or be over 100,000 bytes")
    return command


FileName = Annotated[str, AfterValidator(inside_workspace)]
Command = Annotated[str, AfterValidator(_runnable)]


async def _no_extra_time() -> float:
    return 0.0


@record
class Image:
    name: str = ""  # to pull, or
    context: str = ""  # a folder with a Dockerfile, to build
    build_timeout: float = 600.0


@record
class Place:
    """Where a task's commands run. What is not given is as the campaign or the image has it."""

    workdir: str = "/workspace"
    image: Image | None = None
    whole: bool = False  # the work is the image's whole container, and not just `workdir`
    user: str = ""
    cpus: float | None = None
    memory_mb: int | None = None
    disk_mb: int | None = None
    offline: bool = False  # no granted hosts
    keep_services: bool = False


@dataclass(frozen=True)
class Job:
    command: str  # for bash, in the workspace
    timeout: float
    place: Place = field(default_factory=Place)
    stdin: bytes = b""
    env: Mapping[str, str] = field(default_factory=dict)
    workspace: bytes = b""  # to start from, as an earlier job left it
    disarm: bool = False  # for grading: take out of it what would hang a verifier, or stand in for its files
    clear: tuple[str, ...] = ()  # folders that start empty
    files: Mapping[str, bytes] = field(default_factory=dict)  # they replace whatever is in their place
    installs: tuple[Install, ...] = ()
    path: tuple[str, ...] = ()  # folders for the front of PATH
    keep_workspace: bool = False
    leave_out: tuple[str, ...] = ()  # of the kept workspace
    proxy_port: int | None = None  # on the host's loopback
    on_call: Callable[[], None] = lambda: None  # at each connection to it
    world: Callable[[Any], Awaitable[None]] | None = None  # it takes each connection to WORLD_PORT
    hosts: tuple[str, ...] | None = None  # granted. With None, there is no way to ask for one
    extra_time: Callable[[], Awaitable[float]] = _no_extra_time  # seconds so far that do not count


@dataclass(frozen=True)
class Finished:
    exit_code: int | None  # None if a limit ended it
    limit: str  # time, memory, disk, output or, if the job broke its sandbox, sandbox
    stdout: str  # the end of each
    stderr: str
    workspace: bytes  # an archive that only a sandbox ever opens, or the id of a whole container
    refused_hosts: tuple[str, ...] = ()

    @property
    def output(self) -> str:
        return self.stdout + self.stderr

    @property
    def ending(self) -> str:
        return f"went over the {self.limit} limit" if self.limit else f"exited with status {self.exit_code}"
