"""The built-in agent for screens, `inside/gui_agent.py`."""

import json

from sandboxes.inside.gui_agent import SYSTEM
from sandboxes.presets.preset import Briefing, Launch, Options, Traits, built_in, configured
from sandboxes.presets.tools import SETTINGS

TRAITS = Traits(takes_max_turns=True, takes_system=True, writes_actions=True)


def launch(briefing: Briefing, options: Options) -> Launch:
    system = "\n\n".join(filter(None, [briefing.system, SYSTEM]))
    ours = {"system": system, "screens": 1, "max_turns": options.max_turns or 2000}
    return Launch(built_in("gui_agent", SETTINGS), files={SETTINGS: json.dumps(configured(ours, options))})
