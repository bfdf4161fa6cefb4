"""One rollout in this process: a real sandbox and a real proxy, with no Ray."""

from campaign.plan import Assignment
from campaign.rollouts import roll_out
from sandboxes.harness import Harness, Program, installs_of
from sandboxes.presets.preset import Options
from sandboxes.sandbox import Sandbox
from sandboxes.settings import SandboxSettings
from worlds.blueprint import Supplies


def preset(name, **options):
    return Harness(name, name, Program(), "main", Options(**options))


def command(text, files=None, install=None, image=None):
    return Harness("mine", "", Program(text, files or {}, install=install), "all", image=image)


async def rolled_out(proxy, harness, task, timeout=200, sandbox=None, judge=None, servers=None, simulator=None, **more):
    sandbox = sandbox or Sandbox(SandboxSettings())
    if installs := installs_of(harness) + [server.install for server in (servers or {}).values() if server.install]:
        await sandbox.require(installs=installs)
    assignment = Assignment("train-1-0-0", "g", "train", 1, task, harness, timeout, 0, servers or {}, **more)
    return await roll_out(assignment, Supplies(sandbox, simulator), proxy.recorder, proxy.sampling, judge)
