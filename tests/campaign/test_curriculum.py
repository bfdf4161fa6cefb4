"""The rigger, easy items first and replay, in the real coordinator. A stand-in plays a policy of known skill."""

import json
import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import product
from weakref import WeakValueDictionary

import pytest

from actors.coordinator import Coordinator
from campaign.ledger import Ledger
from campaign.progress import Progress
from campaign.rigging import Rigging
from campaign.setup import Secrets, Setup
from campaign.summaries import Summary
from tests.actors.test_coordinator import Killed, Team, crashing
from tests.campaigns import fenced, plan_of
from tests.endpoints import fake_endpoint
from tests.records import add_call
from trees.errors import Failure
from trees.messages import Message
from trees.records import Mark, Rollout
from worlds import rules
from worlds.rigger import Rig
from worlds.stack import Chain, Stage, load

STEPS = ["touch a", "touch b", "touch c", "touch d"]
TASKS = [{"id": str(2 * i), "prompt": "Go.", "verify": "test -f d", "solution": STEPS} for i in range(3)]
SETTINGS = "run_dir: run\ntasks_per_step: 2\ngroup_size: 4\nmax_staleness: 1\n"


def left(job):
    """The steps that the agent must take itself."""
    stack = load(job.task.wrappers)
    return 4 - sum(len(w.stage) for w in stack if isinstance(w, Stage)) + 4 * sum(isinstance(w, Chain) for w in stack)


def skilled(skill):
    """Half the siblings solve what is at the edge of the policy's skill."""
    return lambda job: float(left(job) < skill(job) + int(job.id.split("-")[3]) % 2)


def rigging_of(plan):
    return Rigging(plan, Setup(plan.settings, None, Secrets.read(plan.settings)))


def coordinator(plan, team):
    return Coordinator(plan, team.ledger, team, Progress(0), plan.settings.rig and rigging_of(plan))


def trials(ledger):
    return [trial for lineup in ledger.lineups() for trial in lineup.trials]


@pytest.mark.parametrize("seed", range(3))
async def test_scaffolds_come_and_go_however_often_the_run_is_killed(tmp_path, seed):
    plan = plan_of(tmp_path, TASKS, SETTINGS + "steps: 30\nrig: {harden: false}", "shell")
    ledger, draws, seen = Ledger(plan.settings.run_dir), random.Random(seed), {}

    def reward(job):
        assert seen.setdefault(job.group, job.task) == job.task and not (job.split == "eval" and job.task.wrappers)
        return skilled(lambda job: 1 + max(0, job.step - 5) // 6)(job)

    while True:
        team = Team(ledger, draws.random(), draws.randint(60, 200) if seed else None, reward)
        with suppress(Killed):
            await coordinator(plan, team).train()
        if not seed or team.steps_to_live >= 0:
            break
    taught = [trial for trial in trials(ledger) if trial.task == "0" and trial.verdict == "on target"]
    helped = [sum(len(wrapper.stage) for wrapper in load(trial.variant)) for trial in taught]
    assert list(dict.fromkeys(helped)) == [3, 2, 1, 0] and helped == sorted(helped, reverse=True)
    assert all(len(ledger.update(step).rollouts) == 8 for step in range(1, 31))


async def test_rig_finds_variants_within_its_budget_and_a_campaign_takes_them(tmp_path):
    skills = {"0": 2, "2": 4, "4": 8}

    async def found(name, rig):
        plan = plan_of(tmp_path, TASKS, f"run_dir: {name}\nrig: {rig}", "shell", "rig")
        team = Team(Ledger(plan.settings.run_dir), reward=skilled(lambda job: skills[job.task.id]))
        await coordinator(plan, team).rig()
        return json.loads(team.ledger.variants.read_text()), len(team.ran)

    variants, _ = await found("run", "true")
    assert len(variants["0"][0]["stage"]) == 2 and "2" not in variants and variants["4"] == [{"chain": "0"}]
    plan = plan_of(tmp_path, TASKS, "variants: run/rig/variants.json\ntasks_per_step: 3", "shell")
    assert {job.task.id: left(job) for job in plan.training(1)} == skills
    assert (await found("poor", "{budget: 7}"))[1] == 3 * 5 + 5


async def test_with_no_known_solution_a_successful_rollout_is_staged(tmp_path):
    plan = plan_of(tmp_path, [{"prompt": "Go.", "verify": "test -f d"}], "rig: true", "shell", "rig")
    rigging, calls = rigging_of(plan), []
    for text in (*map(fenced, STEPS), "Done."):
        calls.append(replace(add_call([], [1], [2], tools="")[0], reply=Message("assistant", text)))
    group = [Rollout("r", "tasks-1", "shell", "g", "rig", 1, "completed", float(not i), tuple(calls)) for i in range(5)]
    await rigging.observe(rig := Rig(), "", group)
    assert [call.arguments["command"] for call in load(rig.candidate)[0].stage] == STEPS[:2]


async def test_the_steps_that_are_left_to_the_agent_vary_where_their_order_is_free(tmp_path):
    free = {"prompt": "Go.", "verify": "test -f a -a -f b", "solution": STEPS[:2]}
    bound = {"prompt": "Go.", "verify": "test -f b", "solution": ["touch a", "cp a b"]}
    plan, staged = plan_of(tmp_path, [free, bound], "rig: true", "shell", "rig"), {}
    for task, step in product(plan.tasks, range(4)):
        group = [Rollout("r", task.id, "shell", "g", "rig", step, "completed", 0.0, ())] * 5
        await rigging_of(plan).observe(rig := Rig(), "", group)
        (stage,) = load(rig.candidate)
        staged.setdefault(task.id, set()).add((stage.stage[0].arguments["command"], stage.shown))
    assert staged == {"tasks-1": {("touch a", True), ("touch b", False)}, "tasks-2": {("touch a", True)}}


async def test_nonsense_endless_code_and_prying_code_each_cost_one_candidate(tmp_path, monkeypatch):
    monkeypatch.setattr(rules, "CODE_SECONDS", 2.0)
    (secret := tmp_path / "secret").write_text("hunter2")

    def proposal(*wrappers):
        return json.dumps({"diagnosis": "It gives up.", "wrappers": wrappers})

    replies = [
        *["Well, I think", '{"diagnosis": "", "wrappers": [{"contract": [{"block": "("}]}]}', "[" * 5000],
        proposal({"contract": {"python": "def filter_action(*_):\n  while True: pass"}}),
        proposal({"contract": {"python": f"def filter_action(*_): return open({str(secret)!r}).read()"}}),
        proposal({"contract": {"python": "def filter_action(action, _): action['arguments']['command']"}}),
        proposal({"stage": STEPS}),
        proposal({"chain": "nowhere"}),
        f"```json\n{proposal({'stage': STEPS[:2], 'shown': True})}\n```",
    ]
    async with fake_endpoint(lambda _: replies.pop(0)) as server:
        rig = f"rig: {{rounds: 7, weakness: It stops early., designer: {{url: '{server.url}', model: d}}}}"
        plan = plan_of(tmp_path, TASKS[:1], rig, "shell", "rig")
        team = Team(Ledger(plan.settings.run_dir), reward=skilled(lambda _: 2))
        await coordinator(plan, team).rig()
    expected = [
        "too hard",
        "the designer failed",
        "time limit",
        "FileNotFoundError",
        "KeyError",
        "solved before",
        "no task",
        "on target",
    ]
    assert [
        text for trial, text in zip(trials(team.ledger), expected, strict=True) if text in trial.verdict
    ] == expected
    assert len(team.ran) == 10 and trials(team.ledger)[-1].diagnosis == "It gives up."
    assert "stops early" in server.requests[0]["messages"][0]["content"] and "hunter2" not in str(server.requests)


async def test_the_budget_bounds_the_designer_and_few_groups_are_in_memory_at_once(tmp_path, monkeypatch):
    tasks, held, most = [TASKS[0] | {"id": str(2 * i)} for i in range(60)], WeakValueDictionary(), 0

    def counting(ledger, name, read=Ledger.rollout):
        nonlocal most
        held[name], most = (rollout := read(ledger, name)), max(most, len(held))
        return rollout

    monkeypatch.setattr(Ledger, "rollout", counting)
    async with fake_endpoint(lambda _: '{"diagnosis": "", "wrappers": [{"chain": "nowhere"}]}') as server:
        rig = f"rig: {{rollouts: 2, budget: 15, designer: {{url: '{server.url}', model: d}}}}"
        plan = plan_of(tmp_path, tasks, rig, "shell", "rig")
        team = Team(Ledger(plan.settings.run_dir), reward=lambda _: 0.0)
        await coordinator(plan, team).rig()
        await (resumed := coordinator(plan, team)).rig()
    assert len(server.requests) == resumed._curriculum._rigging.rigger.candidates == 7 and 0 < most < 80


async def test_easy_items_weigh_more_at_first(tmp_path):
    task = {"id": "0", "prompt": "Go.", "checklist": [{"id": name, "command": "true"} for name in ("easy", "hard")]}
    plan, weights = plan_of(tmp_path, [task], SETTINGS + "steps: 8\nchecklist: {easy_first: 6}", "shell"), {}

    async def roll_out(job):
        easy, hard = job.task.turns[0].items
        weights[job.split, job.step] = easy.weight
        marks = Mark(0, "easy", easy.weight, 0, 0), Mark(0, "hard", hard.weight, 0, None)
        one = Rollout(job.id, "0", "shell", job.group, job.split, job.step, "completed", easy.weight, (), marks=marks)
        team.ledger.write_rollout(one)
        return Summary.of(one)

    (team := Team(Ledger(plan.settings.run_dir))).roll_out = roll_out
    await coordinator(plan, team).train()
    assert weights["train", 3] > weights["train", 5] > weights["train", 7] == weights["eval", 8] == 0.5
    update = team.ledger.update(8)
    assert update.items == {"0 / 1 / easy": (8, 8), "0 / 1 / hard": (0, 8)}
    assert update.total.figures == {"coverage": 0.5, "density": 1, "diversity": 0}


async def test_replay_keeps_to_the_staleness_bound_and_favours_groups_that_differ_most(tmp_path):
    settings = "run_dir: run\nsteps: 60\ntasks_per_step: 3\ngroup_size: 2\nmax_staleness: 1\nreplay: 0.3"
    plan = plan_of(tmp_path, TASKS, settings, "shell")
    team = Team(Ledger(plan.settings.run_dir), reward=lambda job: int(job.task.id) * int(job.id[-1]))
    await coordinator(plan, team).train()
    updates = [team.ledger.update(step) for step in range(2, 61)]
    again = Counter(team.ledger.rollout(name).task for update in updates for name in update.replayed)
    assert again["0"] == 0 and again["4"] > 2 * again["2"] > 0 and again.total() == 2 * 59
    assert {update.counts.staleness for update in updates} == {1} and len(team.weights) == 6 * 60 + 2 * 59


async def test_the_rigger_observes_a_group_in_which_a_fault_was_tried_again(tmp_path):
    plan, reward = plan_of(tmp_path, TASKS, "rig: true", "shell", "rig"), skilled(lambda _: 2)
    team = Team(Ledger(plan.settings.run_dir), reward=lambda job: None if job.id == "rig-1-0-2" else reward(job))
    await coordinator(plan, team).rig()
    assert "rig-1-0-2-retry1" in team.ran and len(json.loads(team.ledger.variants.read_text())) == 3


async def test_a_search_whose_harness_never_calls_the_model_stops_until_that_is_mended(tmp_path):
    plan = plan_of(tmp_path, TASKS, "rig: true", "shell", "rig")
    with pytest.RaisesGroup(pytest.RaisesExc(Failure, match="first round crashed before it called the model")):
        await coordinator(plan, crashing(ledger := Ledger(plan.settings.run_dir), "rig")).rig()
    await coordinator(plan, Team(ledger, reward=skilled(lambda _: 4))).rig()
    assert json.loads(ledger.variants.read_text()) == {}
