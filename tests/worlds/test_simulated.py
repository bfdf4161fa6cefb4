import json

import pytest

from tests.campaign.test_scenarios import HOTEL
from tests.campaigns import call, plan_of, played
from tests.endpoints import fake_endpoint, model_at
from tests.harnesses.test_presets import ADDER, assert_trains_exactly
from tests.scripted import scripted_proxy
from trees.wire import pack, unpack
from worlds.simulated import Recorded, ScenarioStep, SimulatedWorld, Simulation
from worlds.world import Action

SCHEMA = {"properties": {"a": {"type": "integer"}, "b": {}}, "required": ["a"]}
TOOLS = json.dumps([{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"])
SUMS = "task: Add 2 and 3.\nsteps:\n  - {call: add, params: {a: 2, b: 3}, reply: simulated}"


async def texts(world, *actions):
    return [(await world.step(Action(name, arguments))).observation.text for name, arguments in actions]


async def test_recorded_replies_come_first_then_errors_then_a_model():
    recorded = [Recorded(Action("f", {"a": 1, "b": 2}), reply) for reply in ("first", "")]
    recorded.append(Recorded(Action("f", {"a": "wrong"}), "as recorded"))
    async with fake_endpoint(lambda _: "invented") as server:
        await (world := SimulatedWorld(Simulation(TOOLS, tuple(recorded)), model_at(server))).reset(0)
        assert await texts(world, *[("f", {"b": 2, "a": 1})] * 3, ("f", {"a": "wrong"})) == [
            "first",
            "",
            "",
            "as recorded",
        ]
        unknown, wrong, *invented = await texts(world, ("h", {}), ("g", {"a": "x"}), *[("g", {"a": 1})] * 2)
        await world.restore(json.loads(json.dumps(world.state())))
    assert unknown == "Error: there is no tool named h" and wrong.startswith("Error: a: ")
    (request,) = server.requests
    assert (
        invented == ["invented"] * 2
        and json.loads(request["messages"][1]["content"])["recorded"][0]["reply"] == "first"
    )


async def test_failures_follow_the_seed_and_steps_come_in_order():
    steps = ScenarioStep("f", {"a": 1}, "ok", ("down", "busy"), 0.7, (0, 0.001)), ScenarioStep("g", {"a": 2}, "done")

    async def tries(seed, *before):
        await (world := SimulatedWorld(Simulation(TOOLS, steps=steps))).reset(seed)
        assert (await texts(world, ("g", {"a": 2}), *before))[0] == "Error: f must come first"
        said = await texts(world, *[("f", {"a": 1})] * 40, ("g", {"a": 2}))
        assert await world.evaluate() == 1
        return tuple(said)

    seen = [await tries(seed) for seed in range(8)]
    assert seen[3] == await tries(3, ("f", {"a": 9})) and len(set(seen)) > 3
    assert {text for said in seen for text in said} == {"ok", "done", "Error: down", "Error: busy"}


@pytest.mark.parametrize(
    ("harness", "tool"),
    [("tools", "add"), ("claude-code", "mcp__tools__add"), ("codex", "mcp__tools__add")],
)
async def test_any_harness_gets_the_tools_over_mcp(tmp_path, harness, tool):
    replies = call(tool, a=2, b=4), call(tool, a=2, b=3), "Done."
    async with scripted_proxy(*replies, family="qwen3", context=200_000) as proxy:
        rollout = await played(plan_of(tmp_path, SUMS, harness=harness), proxy)
    assert_trains_exactly(rollout, proxy.engine)
    assert (rollout.completion, rollout.marks[0].holds) == (1, 1) and "simulated" in proxy.engine.prompts()[-1]


async def test_one_setting_puts_a_real_server_in_the_place_of_the_simulated(tmp_path):
    plan = plan_of(tmp_path, SUMS, "mcp_servers: {tools: python3 adder.py}", adder_py=ADDER.decode())
    async with scripted_proxy(call("add", a=2, b=3), "Done.") as proxy:
        rollout = await played(plan, proxy)
    assert rollout.reward == 1 and "the sum is 5" in proxy.engine.prompts()[-1]


async def test_a_last_call_counts_though_the_model_never_saw_its_result(tmp_path):
    plan = plan_of(tmp_path, HOTEL.replace("failure_modes", "reply"), harness="{name: tools, max_turns: 1}")
    async with scripted_proxy(call("check_availability", city="beijing", date="2024-06-01")) as proxy:
        rollout = await played(plan, proxy)
    assert (rollout.reward, rollout.completion) == (0.25, 0)


async def test_a_simulator_that_fails_is_a_fault(tmp_path):
    async with fake_endpoint(lambda _: 401) as server, scripted_proxy(call("add", a=1, b=1), "Done.") as proxy:
        rollout = await played(plan_of(tmp_path, SUMS), proxy, simulator=model_at(server))
    assert rollout.outcome == "fault" and "the simulator failed" in rollout.detail


@pytest.mark.parametrize(
    ("replies", "wrappers", "reward"),
    [
        ([call("g")], [{"stage": {"name": "f"}, "shown": True}], 1),
        ([call("f")], [{"stage": {"name": "f"}}], 0.25),
        ([call("x__f") + call("g")], [], 0),
        ([call("nothing") + call("f", n=10**30)], [], 0.25),
    ],
)
async def test_a_call_pays_only_if_the_world_took_it_and_repeating_a_stage_gains_nothing(
    tmp_path, replies, wrappers, reward
):
    scenario, harness = "task: Go.\nsteps: [{call: f}, {call: g}]", "{name: tools, max_turns: 1}"
    async with scripted_proxy(*replies) as proxy:
        rollout = await played(plan_of(tmp_path, scenario, f"wrappers: {json.dumps(wrappers)}", harness), proxy)
    assert rollout.reward == reward
    assert unpack(pack(Action("f", {"n": -(10**30)}))).arguments == {"n": -(10**30)}
