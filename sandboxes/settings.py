"""The `sandbox` section of a campaign file."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from trees.sections import AnyCase, OneOrMany, Section


def _grant(text: str) -> str:
    found = re.fullmatch(r"(\*|(?:\*\.)?[a-z0-9_][a-z0-9_.-]*)(?::(\d{1,5}))?", text := text.strip().lower())
    if not found or int(found[2] or 1) not in range(1, 65536):
        raise ValueError(f"{text!r} is not a host, host:port, *.domain or *")
    return text


Hosts = Annotated[list[Annotated[str, AfterValidator(_grant)]], OneOrMany]
ServerName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,39}$")]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class SandboxSettings(Section):
    backend: Annotated[Literal["auto", "bubblewrap", "docker"], AnyCase] = "auto"
    """What isolates a rollout; `auto` is bubblewrap, or Docker where that cannot run or an image is named."""
    slots: int | None = Field(None, ge=1)
    """Rollouts that run at once on each node; by default, as many as its hardware and the engines' caches allow."""
    nodes: int = Field(0, ge=0)
    """Sandbox nodes to ask an autoscaler for."""
    memory_mb: int = Field(4096, ge=32)
    """Megabytes of memory for all of a sandbox's processes, unless a Harbor task sets its own."""
    disk_mb: int = Field(1024, ge=1, le=2000)
    """Megabytes for the workspace, and as many again for `/tmp`, unless a Harbor task sets its own."""
    processes: int = Field(512, ge=8)
    """Processes in a sandbox, where threads count too."""
    output_mb: int = Field(64, ge=1)
    """Megabytes that a command may print before it is ended."""
    verify_timeout: float | None = Field(None, gt=0)
    """Seconds for a verifier; by default the task's own, or else 120."""

    allow_hosts: Hosts = Field(default_factory=list)
    """Hosts that the agent may reach, each as `host` (ports 80 and 443), `host:port`, `*.domain` or `*`."""
    verifier_allow_hosts: Hosts = Field(default_factory=list)
    """Hosts that a verifier may reach, in the same form."""
    env: Annotated[list[VariableName], OneOrMany] = Field(default_factory=list)
    """Names of variables that the agent gets from the shell that runs arborl, whose values are never stored."""

    image: str = "python:3.15-slim"
    """Under Docker, the image for work that names none."""
    image_gb: float = Field(100.0, gt=0)
    """Gigabytes of images that arborl built or pulled, above which the least recently used are evicted."""
    keep_services: bool = False
    """In every Harbor task, what the agent started runs on for the verifier."""
