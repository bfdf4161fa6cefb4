"""mini-swe-agent. It never compacts, so it has no use for the context window."""

import json
import shlex
from typing import Any

from sandboxes.installs import PYTHON, Install
from sandboxes.job import HOME
from sandboxes.presets.preset import MODEL, Briefing, Launch, Options, Traits, configured

INSTALL = Install("mini-swe-agent", PYTHON, pip=("mini-swe-agent==2.4.6",))
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
TRAITS = Traits(
    INSTALL, (), ("bash", "command"), memory_mb=350, takes_mcp=False, takes_max_turns=True, last_command=SUBMIT
)


def launch(briefing: Briefing, options: Options) -> Launch:
    # The task goes in the configuration, since an argument cannot be longer than 128 kB.
    agent: dict[str, Any] = {"step_limit": options.max_turns or 0}
    if options.trimmed:
        agent |= {"system_template": f"Do the task with your tool, then run: {SUBMIT}", "instance_template": "{{task}}"}
    config = json.dumps(configured({"agent": agent, "run": {"task": briefing.prompt}}, options), ensure_ascii=False)
    argv = [
        f"{INSTALL.mount}/bin/python3",
        "-I",
        "-m",
        "minisweagent",
        "-m",
        f"openai/{MODEL}",
        "-y",
        "--exit-immediately",
    ]
    argv += ["--agent-class", "default", "-l", "0", "-c", "mini.yaml", "-c", f"{HOME}/task.yaml", *options.args]
    env = {
        "MSWEA_CONFIGURED": "true",
        "MSWEA_GLOBAL_CONFIG_DIR": f"{HOME}/.mini",
        "MSWEA_COST_TRACKING": "ignore_errors",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    return Launch(f"exec {shlex.join(argv)} </dev/null", env, {f"{HOME}/task.yaml": config})
