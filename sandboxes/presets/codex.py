"""Codex."""

import shlex
from typing import Any

import tomli_w

from sandboxes.installs import ARM, NODE, Install
from sandboxes.job import SUPPORT
from sandboxes.presets.preset import MODEL, TRIMMED_PROMPT, URL, Briefing, Launch, Options, Traits, configured
from trees.filters import SideSign

INSTALL = Install("codex", NODE, npm=(f"@openai/codex@0.177.4-linux-{'arm64' if ARM else 'x64'}",))
VENDOR = f"{INSTALL.modules}/@openai/codex/vendor/{'aarch64' if ARM else 'x86_64'}-unknown-linux-musl"
SIGNS = (
    SideSign("summary", "x-codex-turn-metadata", '"request_kind":"compaction"'),
    SideSign("subagent", "x-openai-subagent"),
)
TRAITS = Traits(INSTALL, SIGNS, ("exec_command", "cmd"), memory_mb=300)
STATE = f"{SUPPORT}/codex"  # under /tmp, it would not make its `apply_patch` program


def launch(briefing: Briefing, options: Options) -> Launch:
    off = ["daemon_auto_start", "daemon_updates", "apps", "plugins", "remote_plugin"]
    provider = {"name": "arborl", "base_url": f"{URL}/v1", "env_key": "OPENAI_API_KEY", "wire_api": "responses"}
    config: dict[str, Any] = {
        "model": MODEL,
        "model_provider": "arborl",
        "model_providers": {"arborl": provider},
        "model_context_window": briefing.context_length,
        "check_for_update_on_startup": False,
        "web_search": "disabled",
        "analytics": {"enabled": False},
        "feedback": {"enabled": False},
        "mcp_servers": {name: {"command": path, "required": True} for name, path in briefing.mcp.items()},
    }
    if options.trimmed:
        off += ["goals", "view_image"]
        config |= {
            "model_instructions_file": f"{STATE}/instructions.md",
            "include_permissions_instructions": False,
            "include_environment_context": False,
            "agents": {"enabled": False},
            "skills": {"include_instructions": False, "bundled": {"enabled": False}},
            "tools": {"experimental_request_user_input": {"enabled": False}},
        }
    config["features"] = dict.fromkeys(off, False)
    argv = [
        f"{VENDOR}/bin/codex",
        "exec",
        "--skip-git-repo-check",
        "--json",
        "--dangerously-bypass-approvals-and-sandbox",
    ]
    files = {
        f"{STATE}/config.toml": tomli_w.dumps(configured(config, options)),
        f"{STATE}/instructions.md": TRIMMED_PROMPT,
    }
    return Launch(
        f"PATH=$PATH:{VENDOR}/codex-path exec {shlex.join([*argv, *options.args])} -", {"CODEX_HOME": STATE}, files
    )
