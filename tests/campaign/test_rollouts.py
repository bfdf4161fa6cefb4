"""Real sandboxes, the real proxy and the real `shell` agent, with a scripted model."""

import asyncio
import shutil
from types import SimpleNamespace

import pytest

from campaign import rollouts
from campaign.tasks.task import Task
from grading.verifier import Verifier
from proxy.recorder import Recorder
from proxy.responder import Sampling
from proxy.tokens import TokenResponder
from sandboxes.sandbox import Sandbox
from sandboxes.settings import SandboxSettings
from tests import episodes
from tests.campaigns import plan_of
from tests.scripted import HANG, ScriptedEngine, renderer_for, scripted_proxy
from trees.records import messages_of
from worlds.blueprint import Supplies

SHELL = episodes.preset("shell")
COPIED = Verifier("verify", 'grep -qx hi b.txt && test "$(ls | xargs)" = "a.txt b.txt"', {})


async def roll_out(proxy, harness, verifier=COPIED, timeout=30):
    harness = episodes.command(harness, {"agent.py": b""}) if isinstance(harness, str) else harness
    task = Task("copy", "Copy a.txt to b.txt.", {"a.txt": b"hi\n"}, verifier)
    return await episodes.rolled_out(proxy, harness, task, timeout)


async def test_the_shell_agent_sees_each_output_and_its_turns_are_one_chain():
    async with scripted_proxy(
        "```bash\ncat a.txt nope\n```", "```sh\nsleep 99 & cp a.txt b.txt\n```", "Done."
    ) as proxy:
        rollout = await roll_out(proxy, SHELL)
    assert (rollout.outcome, rollout.reward) == ("completed", 1)
    assert [(call.parent, call.dropped) for call in rollout.calls] == [(None, None), (0, None), (1, None)]
    seen = messages_of(rollout.calls, 2)[-4].content
    assert "hi\n" in seen and "No such file" in seen and "exit status 1" in seen


@pytest.mark.parametrize(
    ("command", "outcome", "reward"),
    [
        ("cp a.txt b.txt", "completed", 1),
        ("exit 3", "crashed", 0),
        ("no-such-program", "crashed", 0),
        ("cp a.txt b.txt; kill -9 $$", "crashed", 1),
        ("trap '' TERM; sleep 99", "timeout", 0),
        ("cp a.txt b.txt; sleep 99", "timeout", 1),
    ],
)
async def test_what_the_agent_caused_is_graded(command, outcome, reward):
    async with scripted_proxy("hi") as proxy:
        rollout = await roll_out(proxy, command, timeout=1 if "sleep" in command else 30)
    assert (rollout.outcome, rollout.reward) == (outcome, reward)


async def test_what_we_caused_has_no_reward():
    async with scripted_proxy("```bash\ncp a.txt b.txt\n```", RuntimeError("boom")) as proxy:
        engine_failed = await roll_out(proxy, SHELL)
    async with scripted_proxy("Done.") as proxy:
        scorer_failed = await roll_out(proxy, SHELL, Verifier("score", "echo nan", {}))
    for rollout, cause in ((engine_failed, "boom"), (scorer_failed, "scorer failed")):
        assert (rollout.outcome, rollout.reward, rollout.calls[0].dropped) == ("fault", None, "fault")
        assert cause in rollout.detail


@pytest.mark.parametrize("runs_out", [False, True])
async def test_an_episode_goes_on_when_its_proxy_dies_in_mid_call(tmp_path, runs_out):
    renderer, sampling = renderer_for("plain"), Sampling(1.0, 99, 4096)
    last, seconds = ("```bash\nsleep 99\n```", 4) if runs_out else ("```bash\ncp a.txt b.txt\n```", 30)
    engine = ScriptedEngine(renderer, ["```bash\ncat a.txt\n```", HANG, last, "Done."])
    first, second = (Recorder(TokenResponder(renderer, engine, sampling), folder=tmp_path / "journals") for _ in "ab")
    restarting = SimpleNamespace(open=(await first.__aenter__()).open, waited=second.waited, close=second.close)
    rolling = asyncio.create_task(
        roll_out(SimpleNamespace(recorder=restarting, sampling=sampling), SHELL, timeout=seconds)
    )
    while len(engine.requests) < 2:
        await asyncio.sleep(0.01)
    shutil.copytree(tmp_path / "journals", tmp_path / "at its death")
    await first.__aexit__()
    shutil.copytree(tmp_path / "at its death", tmp_path / "journals", dirs_exist_ok=True)
    async with second:
        rollout = await rolling
    if runs_out:  # the time that it had spent queued went with the proxy
        assert rollout.outcome == "fault" and "after the proxy was restarted" in rollout.detail
        return
    assert (rollout.outcome, rollout.reward) == ("completed", 1) and len(list((tmp_path / "journals").iterdir())) == 1
    assert [(call.parent, call.dropped) for call in rollout.calls] == [(None, None), (0, None), (1, None)]


async def test_time_queued_in_the_engine_does_not_count():
    async with scripted_proxy("```bash\ncp a.txt b.txt\n```", "Done.", waited=2.0) as proxy:
        rollout = await roll_out(proxy, SHELL, timeout=1.5)
    assert (rollout.outcome, len(rollout.calls)) == ("completed", 2)


async def test_few_harnesses_start_at_once_and_waiting_for_a_turn_is_not_held_against_them(tmp_path, monkeypatch):
    monkeypatch.setattr("sandboxes.sandbox.cores", lambda: 1)
    agent = """
import json, os, time, urllib.request
print(time.time()); time.sleep(1); print(time.time())
body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Go."}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
time.sleep(1); print(time.time())
"""
    harness = "{name: slow, command: python3 agent.py}"
    plan = plan_of(tmp_path, [{"prompt": "Go.", "verify": "true"}], "timeout: 5", harness, agent_py=agent)
    supplies, group = (
        Supplies(Sandbox(SandboxSettings())),
        plan.group("train", 1, 0, plan.tasks[0], plan.harnesses[0], 20),
    )
    async with scripted_proxy(*["Done."] * 20) as proxy:
        ended = await asyncio.gather(
            *(rollouts.roll_out(one, supplies, proxy.recorder, proxy.sampling) for one in group)
        )
    assert {rollout.outcome for rollout in ended} == {"completed"}
    times = [list(map(float, rollout.harness_output.split())) for rollout in ended]
    assert max(sum(began <= now < ready for began, ready, _ in times) for now, _, _ in times) == 4
    assert max(sum(began <= now < done for began, _, done in times) for now, _, _ in times) > 4
