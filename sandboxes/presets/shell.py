"""The built-in agent, `inside/shell_agent.py`."""

from sandboxes.backend import PROGRAMS
from sandboxes.job import PYTHON
from sandboxes.presets.preset import Briefing, Launch, Options, Traits

TRAITS = Traits(takes_mcp=False, takes_max_turns=True)


def launch(briefing: Briefing, options: Options) -> Launch:
    program = f"import sys; sys.path.append('{PROGRAMS}'); from inside.shell_agent import main; main()"
    return Launch(f'exec {PYTHON} -I -S -X utf8 -c "{program}" {options.max_turns or 30}')
