"""opencode."""

import json
import shlex
from typing import Any

from sandboxes.installs import ARM, NODE, Install
from sandboxes.job import HOME
from sandboxes.presets.preset import MODEL, TRIMMED_PROMPT, URL, Briefing, Launch, Options, Traits, configured
from trees.filters import SideSign

PACKAGE = "opencode-linux-arm64" if ARM else "opencode-linux-x64-baseline"
INSTALL = Install("opencode", NODE, npm=(f"{PACKAGE}@1.19.5",))
TRAITS = Traits(
    INSTALL, (SideSign("subagent", "x-parent-session-id"),), ("bash", "command"), memory_mb=800, takes_max_turns=True
)


def launch(briefing: Briefing, options: Options) -> Launch:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{URL}/v1", "apiKey": briefing.key},
        "models": {MODEL: {"limit": {"context": briefing.context_length, "output": briefing.max_new_tokens}}},
    }
    agent: dict[str, Any] = {"steps": options.max_turns} if options.max_turns else {}
    allowed = {"*": "allow"}
    if options.trimmed:
        agent["prompt"] = TRIMMED_PROMPT
        allowed = {"*": "deny", "bash": "allow"} | {f"{name}_*": "allow" for name in briefing.mcp}
    config = {
        "share": "disabled",
        "snapshot": False,
        "model": f"arborl/{MODEL}",
        "provider": {"arborl": provider},
        "permission": allowed,
        "agent": {"build": agent},
        "mcp": {name: {"type": "local", "command": [path]} for name, path in briefing.mcp.items()},
    }
    off = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "CLAUDE_CODE")
    env = {f"OPENCODE_DISABLE_{name}": "1" for name in off} | {
        "OPENCODE_CONFIG_CONTENT": json.dumps(configured(config, options))
    }
    env |= {f"XDG_{kind}_HOME": f"{HOME}/.{kind.lower()}" for kind in ("CONFIG", "DATA", "CACHE", "STATE")}
    argv = [
        f"{INSTALL.modules}/{PACKAGE}/bin/opencode",
        "run",
        "--pure",
        "--format",
        "json",
        "--title",
        "task",
        *options.args,
    ]
    return Launch(f"exec {shlex.join(argv)}", env)
