"""Public dialogues, which are not in this repository. Two variables name the files.

TAU_BENCH   historical_trajectories/gpt-4o-airline.json, of sierra-research/tau-bench
CM2_SAMPLE  the sample with checklists, of namezhenzhang/CM2-RLCR-Tool-Agent
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from campaign.labelling.reading import read_lines
from campaign.tasks.find import read_tasks
from tests.campaign.labelling.test_writing import author, run
from tests.jobs import ARBORL
from worlds.simulated import SimulatedWorld, Simulation
from worlds.world import Action


def file_in(variable):
    return Path(os.environ.get(variable) or pytest.skip(f"{variable} is not set"))


async def test_every_airline_dialogue_imports_and_gives_back_every_recorded_reply():
    lines, broken = read_lines(path := file_in("TAU_BENCH"), print)
    assert (len(lines), broken) == (200, 0)
    calls = repeated = changed = 0
    for line, given in zip(lines, json.loads(path.read_bytes()), strict=True):
        world, seen = SimulatedWorld(Simulation(line.dialogue.tools, line.dialogue.recorded)), {}
        await world.reset(0)
        made = [call["function"] for message in given["traj"] for call in message.get("tool_calls") or ()]
        replies = [message["content"] for message in given["traj"] if message["role"] == "tool"]
        for call, reply in zip(made, replies, strict=True):
            action = Action(call["name"], dict(reversed(json.loads(call["arguments"]).items())))
            assert (await world.step(action)).observation.text == reply, line.place
            calls, repeated = calls + 1, repeated + (action.key in seen)
            changed, seen[action.key] = changed + (seen.get(action.key, reply) != reply), reply
    print(f"{calls} calls, of which {repeated} repeat an earlier one, and {changed} of those get another reply")
    assert changed


def test_pass_to_the_k_is_the_published_one():
    output = subprocess.check_output([*ARBORL, "checklist", "passes", file_in("TAU_BENCH")], text=True)
    assert [line.split()[1] for line in output.splitlines()] == ["0.420,", "0.273,", "0.220,", "0.200,"]


async def test_the_airline_dialogues_become_tasks(tmp_path):
    def answer(request):
        if draft := json.loads(request["messages"][1]["content"]).get("draft"):
            return json.dumps({"tools": [tool | {"description": "A tool."} for tool in draft]})
        return author(request)

    await run(answer, "write", file_in("TAU_BENCH"), tmp_path / "tasks.jsonl", "--variants", 1)
    tasks = read_tasks(tmp_path / "tasks.jsonl")
    assert len(tasks) == 400 and all(turn.items for task in tasks for turn in task.turns)


def test_the_sample_of_cm2_loads_unchanged():
    (task,), (given,) = read_tasks(path := file_in("CM2_SAMPLE")), json.loads(path.read_bytes())
    assert task.id == given["uuid"] and json.loads(task.world.simulation.tools) == given["tools"]
    for turn, items in zip(task.turns, given["checklists"][0], strict=True):
        assert [(one.id, one.question, list(one.needs), one.required) for one in turn.items] == [
            (one["id"], one["question"], one["dependence"], one["required_for_next_turn"]) for one in items
        ]
        assert [one.weight for one in turn.items] == pytest.approx([one["weight"] for one in items])
