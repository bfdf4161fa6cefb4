"""The built-in shell agent, `inside/shell_agent.py`."""

from sandboxes.presets.preset import Briefing, Launch, Options, Traits, built_in

TRAITS = Traits(takes_mcp=False, takes_max_turns=True)


def launch(briefing: Briefing, options: Options) -> Launch:
    return Launch(built_in("shell_agent", options.max_turns or 30))
