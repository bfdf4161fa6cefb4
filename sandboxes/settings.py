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
    slots: int | None = Field(None, ge=1)  # rollouts that run at once on a node; None follows its hardware
    nodes: int = Field(0, ge=0)  # to ask an autoscaler for
    memory_mb: int = Field(4096, ge=32)
    disk_mb: int = Field(1024, ge=1, le=2000)  # for the workspace, and as much again for /tmp
    processes: int = Field(512, ge=8)  # threads count too
    output_mb: int = Field(64, ge=1)
    verify_timeout: float | None = Field(None, gt=0)  # None takes the task's own, or else 120 seconds

    allow_hosts: Hosts = Field(default_factory=list)
    verifier_allow_hosts: Hosts = Field(default_factory=list)
    env: Annotated[list[VariableName], OneOrMany] = Field(default_factory=list)  # names: values are never stored

    image: str = "python:3.12-slim"  # under Docker, for work that names no image
    image_gb: float = Field(100.0, gt=0)  # for the images that arborl builds and pulls
    keep_services: bool = False  # in a task's own container, what the agent started runs on for the verifier
