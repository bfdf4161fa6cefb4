"""A harness, and the job that runs it on a task."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import field, replace

from sandboxes.installs import Install
from sandboxes.job import ENV_FILE, SUPPORT, WORLD_PORT, Finished, Image, Job
from sandboxes.presets import PRESETS
from sandboxes.presets.preset import MCP_CONFIG, URL, Briefing, Launch, Options, Traits
from trees.filters import Train
from trees.records import Outcome
from trees.wire import record


@record
class Program:
    """A user's command with what it needs: a harness, or an MCP server."""

    command: str = ""
    files: dict[str, bytes] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    install: Install | None = None


@record
class Harness:
    name: str
    preset: str  # empty for a command
    program: Program
    train: Train
    options: Options = field(default_factory=Options)
    image: Image | None = None
    weight: float = 1.0


# The MCP server that a harness starts for a world. The world itself is outside the sandbox.
TO_WORLD = Program(f"exec 3<>/dev/tcp/127.0.0.1/{WORLD_PORT}; cat <&3 & cat >&3; kill $!")


def harness_job(harness: Harness, base: Job, briefing: Briefing, servers: Mapping[str, Program]) -> Job:
    """`base` holds what comes from the task and the campaign: its place, files, variables, limits and routes."""
    preset, program = PRESETS.get(harness.preset), harness.program
    launch = preset.launch(briefing, harness.options) if preset else Launch(program.command)
    env = {
        "OPENAI_BASE_URL": f"{URL}/v1",
        "OPENAI_API_KEY": briefing.key,
        "ANTHROPIC_BASE_URL": URL,
        "ANTHROPIC_API_KEY": briefing.key,
        "MCP_CONFIG": MCP_CONFIG,
        "DO_NOT_TRACK": "1",
    }
    system = "" if traits_of(harness).takes_system else briefing.system
    prompt = "\n\n".join(filter(None, [system, briefing.prompt]))
    listing = {"mcpServers": {name: {"command": path, "args": []} for name, path in briefing.mcp.items()}}
    texts = launch.files | {MCP_CONFIG: json.dumps(listing)}
    files = {**base.files, **program.files} | {path: text.encode() for path, text in texts.items()}
    for name, server in servers.items():
        files |= _server_files(name, server)
    return replace(
        base,
        command=launch.command,
        place=replace(base.place, image=harness.image) if harness.image else base.place,
        stdin=prompt.encode(),
        env=dict(base.env) | env | launch.env | program.env,
        files=files,
        installs=tuple(dict.fromkeys(installs_of(harness) + [s.install for s in servers.values() if s.install])),
        path=(f"{program.install.mount}/bin",) if program.install else (),
        keep_workspace=True,
        leave_out=tuple(program.files),
    )


def installs_of(harness: Harness) -> list[Install]:
    return [install for install in (traits_of(harness).install, harness.program.install) if install]


def traits_of(harness: Harness) -> Traits:
    return PRESETS[harness.preset].TRAITS if harness.preset else Traits()


def server_path(name: str) -> str:
    return f"{SUPPORT}/mcp/{name}.sh"


def _server_files(name: str, server: Program) -> dict[str, bytes]:
    """Harnesses hand a server few of their variables, so its script brings back those that the job began with."""
    folder = f"{SUPPORT}/mcp/{name}"
    lines = ["#!/bin/bash", f"while IFS= read -rd '' pair; do export \"$pair\"; done <{ENV_FILE} 2>/dev/null"]
    lines += [f"export {key}={shlex.quote(value)}" for key, value in server.env.items()]
    lines += [f"export PATH={server.install.mount}/bin:$PATH"] if server.install else []
    lines += [f"cd {folder}"] if server.files else []
    script = "\n".join([*lines, server.command, ""]).encode()
    return {server_path(name): script} | {f"{folder}/{path}": content for path, content in server.files.items()}


def outcome_of(finished: Finished) -> Outcome:
    if finished.limit == "time":
        return "timeout"
    return "completed" if finished.exit_code == 0 else "crashed"
