"""Claude Code."""

import json
import shlex

from sandboxes.installs import ARM, NODE, Install
from sandboxes.job import HOME
from sandboxes.presets.preset import MCP_CONFIG, MODEL, TRIMMED_PROMPT, Briefing, Launch, Options, Traits, configured
from trees.filters import SideSign

PACKAGE = f"@anthropic-ai/claude-code-linux-{'arm64' if ARM else 'x64'}"
INSTALL = Install("claude-code", NODE, npm=(f"{PACKAGE}@2.1.358",))
CLASS = "x-claude-code-request-class"
SIGNS = (
    SideSign("subagent", CLASS, "subagent"),
    SideSign("summary", CLASS, "compaction"),
    SideSign("title", CLASS, "auxiliary"),
)
TRAITS = Traits(INSTALL, SIGNS, ("Bash", "command"), memory_mb=300, takes_max_turns=True)


def launch(briefing: Briefing, options: Options) -> Launch:
    argv = [f"{INSTALL.modules}/{PACKAGE}/claude", "-p", "--output-format", "json", "--model", MODEL]
    argv += [
        "--dangerously-skip-permissions",
        "--no-session-persistence",
        "--strict-mcp-config",
        "--mcp-config",
        MCP_CONFIG,
    ]
    argv += ["--settings", json.dumps(configured({}, options))]
    if options.trimmed:
        argv += ["--bare", "--system-prompt", TRIMMED_PROMPT, "--tools", "Bash"]
    else:  # these two need Anthropic's servers
        argv += ["--disallowedTools", "WebSearch,WebFetch"]
    if options.max_turns:
        argv += ["--max-turns", str(options.max_turns)]
    env = {
        "CLAUDE_CONFIG_DIR": f"{HOME}/.claude",
        "IS_SANDBOX": "1",  # else it refuses to skip permissions as root
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(briefing.context_length),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(briefing.max_new_tokens),
    }
    if briefing.context_length < 32768:  # it keeps so much in reserve that it would compact at every call
        env = env | {"DISABLE_AUTO_COMPACT": "1", "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "32768"}
    return Launch(f"exec {shlex.join([*argv, *options.args])}", env)
