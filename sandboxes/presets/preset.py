"""What a preset is given, and what it gives back. Each preset is a module with `TRAITS` and `launch`."""

import json
from dataclasses import dataclass, field
from typing import Any, Protocol

from sandboxes.backend import PROGRAMS
from sandboxes.installs import Install
from sandboxes.job import PROXY_PORT, PYTHON, SUPPORT
from trees.filters import SideSign
from trees.wire import record

URL = f"http://127.0.0.1:{PROXY_PORT}"
MODEL = "policy"  # a name that a harness knows would switch its prompts and tools
MCP_CONFIG = f"{SUPPORT}/mcp.json"
TRIMMED_PROMPT = "You work in a Linux shell. Do the task with your tool, then reply Done."


@record
class Options:
    """What a user may say to a preset."""

    trimmed: bool = False  # a short system prompt and only the shell tool, for small models
    args: tuple[str, ...] = ()
    config: str = "{}"  # JSON, merged into the harness's own configuration
    max_turns: int | None = None


@dataclass(frozen=True)
class Briefing:
    """What a harness is told."""

    prompt: str
    key: str
    context_length: int
    max_new_tokens: int
    mcp: dict[str, str]  # name -> the program that starts that server
    system: str = ""  # the task's own standing instructions


@dataclass(frozen=True)
class Launch:
    """How a preset is started. Its command gets the prompt on standard input."""

    command: str
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # by absolute path


@dataclass(frozen=True)
class Traits:
    install: Install | None = None
    side_signs: tuple[SideSign, ...] = ()
    shell_tool: tuple[str, str] | None = None  # its name, and its argument
    memory_mb: int = 150  # what one rollout usually takes
    takes_mcp: bool = True
    takes_max_turns: bool = False
    takes_system: bool = False  # if not, a task's standing instructions come before its prompt
    writes_actions: bool = False  # as lines such as `click 3 4`, and not as tool calls
    last_command: str = ""  # if it ends on a command, and not on a reply with no call


class Preset(Protocol):
    TRAITS: Traits

    def launch(self, briefing: Briefing, options: Options) -> Launch: ...


def built_in(module: str, argument: object) -> str:
    """The command that runs one of our agents in `inside/`."""
    program = f"import sys; sys.path.append('{PROGRAMS}'); from inside.{module} import main; main()"
    return f'exec {PYTHON} -I -S -X utf8 -c "{program}" {argument}'


def configured(ours: dict[str, Any], options: Options) -> dict[str, Any]:
    """Our configuration of a harness, with the user's merged over it."""

    def merge(base: Any, over: Any) -> Any:
        if not isinstance(base, dict) or not isinstance(over, dict):
            return over
        return base | {key: merge(base.get(key), value) for key, value in over.items()}

    return merge(ours, json.loads(options.config))
