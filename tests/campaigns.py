"""A campaign from its files, and one rollout of it in this process."""

import json

from campaign.file import read_campaign
from campaign.plan import read_plan
from campaign.rollouts import roll_out
from sandboxes.sandbox import Sandbox
from sandboxes.settings import SandboxSettings
from worlds.blueprint import Supplies


def plan_of(folder, tasks, settings="", harness="tools", purpose="train", **files):
    """`tasks` is a list of lines, or the text of a scenario. A file `a_py` is written as a.py."""
    name = "tasks.yaml" if isinstance(tasks, str) else "tasks.jsonl"
    (folder / name).write_text(tasks if isinstance(tasks, str) else "\n".join(map(json.dumps, tasks)))
    for file, text in files.items():
        (folder / ".".join(file.rsplit("_", 1))).write_text(text)
    (folder / "c.yaml").write_text(f"model: m\nharnesses: [{harness}]\ntasks: {name}\neval_tasks: {name}\n{settings}")
    return read_plan(read_campaign(folder / "c.yaml"), purpose)


async def played(plan, proxy, task=0, split="train", judge=None, simulator=None):
    sandbox = Sandbox(SandboxSettings())
    await sandbox.require(installs=plan.installs()) if plan.installs() else None
    (assignment,) = plan.group(split, 1, 0, plan.tasks[task], plan.harnesses[0], 1)
    return await roll_out(assignment, Supplies(sandbox, simulator), proxy.recorder, proxy.sampling, judge)


def call(tool, **arguments):
    return f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>"


def fenced(command):
    return f"```bash\n{command}\n```"
