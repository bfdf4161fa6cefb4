"""Simulated tools: a call among 5,000 definitions against one among 5, over MCP from a real sandbox."""

import asyncio
import json
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.report import options, report
from campaign.tasks.find import read_tasks
from sandboxes.backend import PROGRAMS
from sandboxes.harness import TO_WORLD, Harness, Program, harness_job, server_path
from sandboxes.inside.mcp_client import SERVER
from sandboxes.job import PYTHON, Job
from sandboxes.presets.preset import Briefing
from sandboxes.sandbox import Sandbox
from sandboxes.settings import SandboxSettings
from worlds.blueprint import KINDS, Supplies
from worlds.play import Play
from worlds.serving import serve

CALLS = 2000
AGENT = f"""
import json, sys, time
sys.path.append("{PROGRAMS}")
from inside.mcp_client import connect
client, started = connect()["{SERVER}"], time.perf_counter()
count, listed = len(client.tools()), time.perf_counter()
for i in range({CALLS}):
    assert client.call("tool_0", dict(field_0="x"))["content"][0]["text"] == "ok"
    assert client.call(f"tool_{{7 * i % count}}", dict(field_0=1))["isError"]
print(json.dumps([listed - started, time.perf_counter() - listed]))
"""


async def measure(count: int, folder: Path) -> tuple[float, float, float]:
    """The seconds to load the definitions, to list them, and to make the calls."""
    schema = {"properties": {f"field_{i}": {"type": "string", "description": "One of its inputs."} for i in range(5)}}
    tools = [
        {"name": f"tool_{i}", "description": "It does one thing. " * 5, "parameters": schema} for i in range(count)
    ]
    (folder / f"{count}.json").write_text(json.dumps(tools))
    step = {"call": "tool_0", "params": {"field_0": "x"}, "reply": "ok"}
    (folder / "s.yaml").write_text(json.dumps({"task": "Go.", "tools": f"{count}.json", "steps": [step]}))
    started, (task,), sandbox = time.perf_counter(), read_tasks(folder / "s.yaml"), Sandbox(SandboxSettings())
    loading = time.perf_counter() - started
    assert task.world
    await (world := KINDS[task.world.kind](task.world, Supplies(sandbox))).reset(0)

    async def no_call() -> int:
        return -1

    job = Job("", 600, world=partial(serve, Play(world, 3 * CALLS, no_call)))
    agent = Harness("", "", Program(f"{PYTHON} agent.py", {"agent.py": AGENT.encode()}), "all")
    briefing = Briefing("", "", 0, 0, {SERVER: server_path(SERVER)})
    finished = await sandbox.run(harness_job(agent, job, briefing, {SERVER: TO_WORLD}))
    assert finished.exit_code == 0, finished.output
    listing, calling = json.loads(finished.stdout)
    return loading, listing, calling


def main() -> None:
    arguments = options(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        few, many = (asyncio.run(measure(count, Path(folder))) for count in (5, 5000))
    details = {"ms_a_call": [round(500 * one[2] / CALLS, 3) for one in (few, many)]}
    seconds = {"seconds_to_load": round(many[0], 2), "seconds_to_list": round(many[1], 2)}
    report(arguments.json, f"{2 * CALLS} calls among 5,000 tools", "among 5", few[2], many[2], **details, **seconds)


if __name__ == "__main__":
    main()
