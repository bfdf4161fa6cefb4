"""OpenClaw."""

import json
import shlex
from typing import Any

from sandboxes.installs import NODE, Install
from sandboxes.job import HOME
from sandboxes.presets.preset import MODEL, URL, Briefing, Launch, Options, Traits, configured
from trees.filters import SideSign

# Its install script, which we do not run, clears away an earlier version and then this marker.
PENDING = "lib/node_modules/openclaw/.openclaw-lifecycle-pending"
INSTALL = Install("openclaw", NODE, npm=("openclaw@2026.9.6",), remove=(PENDING,))
TRAITS = Traits(INSTALL, (SideSign("subagent", text="[Subagent Context]"),), ("exec", "command"), memory_mb=1500)
STATE = f"{HOME}/.openclaw"


def launch(briefing: Briefing, options: Options) -> Launch:
    limits = {"contextWindow": briefing.context_length, "maxTokens": briefing.max_new_tokens}
    model = {"id": MODEL, "name": MODEL, "reasoning": True, "input": ["text"]} | limits
    provider = {"baseUrl": f"{URL}/v1", "apiKey": briefing.key, "api": "openai-completions", "models": [model]}
    # Its default compaction audits the summary, and gives up on the task if it finds fault.
    agent: dict[str, Any] = {
        "model": {"primary": f"arborl/{MODEL}"},
        "skipBootstrap": True,
        "compaction": {"mode": "default"},
    }
    config: dict[str, Any] = {
        "update": {"checkOnStart": False, "auto": {"enabled": False}},
        "telemetry": {"enabled": False},
        "models": {"mode": "replace", "catalogRefresh": {"enabled": False}, "providers": {"arborl": provider}},
        "agents": {"defaults": agent},
        "mcp": {"servers": {name: {"command": path} for name, path in briefing.mcp.items()}},
    }
    if options.trimmed:
        agent["skills"] = []
        allowed = ["exec", *(f"{name}__*" for name in briefing.mcp)]
        config |= {"tools": {"allow": allowed, "toolSearch": False}, "plugins": {"enabled": False}}
    program = f"{INSTALL.mount}/bin/node {INSTALL.modules}/openclaw/openclaw.mjs"
    command = f'exec {program} agent exec --message-file - --cwd "$PWD" --json --timeout 0 {shlex.join(options.args)}'
    env = {"OPENCLAW_HOME": HOME, "OPENCLAW_NO_AUTO_UPDATE": "1", "OPENCLAW_DISABLE_BONJOUR": "1"}
    return Launch(command, env, {f"{STATE}/openclaw.json": json.dumps(configured(config, options))})
