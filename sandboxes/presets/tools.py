"""The built-in tool-calling agent, `inside/tools_agent.py`."""

import json

from sandboxes.job import SUPPORT
from sandboxes.presets.preset import Briefing, Launch, Options, Traits, built_in, configured

TRAITS = Traits(takes_max_turns=True, takes_system=True)
SYSTEM = "Do what the user asks, with your tools."
SETTINGS = f"{SUPPORT}/agent.json"


def launch(briefing: Briefing, options: Options) -> Launch:
    ours = {"system": briefing.system or SYSTEM, "tool_choice": "auto", "max_turns": options.max_turns or 200}
    return Launch(built_in("tools_agent", SETTINGS), files={SETTINGS: json.dumps(configured(ours, options))})
