"""The harnesses that arborl can install and configure. A new one is a file here, and a line below."""

from sandboxes.presets import claude_code, codex, gui, mini_swe_agent, openclaw, opencode, shell, tools
from sandboxes.presets.preset import Preset

PRESETS: dict[str, Preset] = {
    "claude-code": claude_code,
    "codex": codex,
    "gui": gui,
    "mini-swe-agent": mini_swe_agent,
    "openclaw": openclaw,
    "opencode": opencode,
    "shell": shell,
    "tools": tools,
}
