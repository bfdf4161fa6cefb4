import asyncio
import json
import shutil
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx2
import psutil
import pytest

from assistant import agent, questions, server
from assistant.guards import Permit, shown_actions
from assistant.settings import read_offer
from campaign.export import export
from campaign.ledger import Ledger, Run
from campaign.report import report_html
from campaign.settings import WarmStart
from campaign.show import show
from campaign.status import status_text
from campaign.warm_start import _successes
from tests.assistants import KEYS, latest_question, serving, write_assistant
from tests.campaigns import fenced
from tests.endpoints import fake_endpoint
from tests.models import save_tiny_model
from tests.phones import fleet
from tests.screens import write_screenspot
from trees.errors import BadInput
from trees.messages import Message, ToolCall

NOWHERE = "http://127.0.0.1:9/v1"  # only read, and never called


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)


@asynccontextmanager
async def assistant(folder, *replies, **files):
    """The model gives the replies in turn, and then says Done."""
    replies = list(replies)
    async with (
        fake_endpoint(lambda _: replies.pop(0) if replies else "Done.") as model,
        serving(write_assistant(folder, model.url, **files)) as (anna, bo),
    ):
        yield SimpleNamespace(anna=anna, bo=bo, say=lambda *more: replies.extend(more), requests=model.requests)


@asynccontextmanager
async def with_phone(folder, *replies, campaign="", **files):
    async with fleet(1) as ((phone,), _, _):
        world = f"worlds: {{phone: {{devices: {{urls: '{phone.url}', settle: 0, grid: 50}}, options: {{task: type-abc}}}}}}\n"
        async with assistant(folder, *replies, campaign=world + campaign, anna="screen: phone", **files) as it:
            yield it, phone


def rollouts(folder):
    return [json.loads(line) for line in export(Ledger(folder / "run"))]


def warm_start_takes(folder):
    plan = SimpleNamespace(settings=SimpleNamespace(warm_start=WarmStart(runs=[str(folder / "run")])), eval_tasks=[])
    return [name for _, name in _successes(plan, Ledger(folder / "none"))]


async def test_a_task_has_no_reward_until_its_user_gives_a_verdict(tmp_path):
    async with assistant(tmp_path, fenced("tee b.txt <a.txt")) as it:
        report = await it.anna("do_task", request="Copy a.txt.")
        assert (
            "Task 1, by command line: completed" in report and "apples" in report and "Nothing has verified" in report
        )
        assert [one["reward"] for one in rollouts(tmp_path)] == [None] and not warm_start_takes(tmp_path)
        _, yes, no = latest_question(tmp_path)
        assert "ERROR" in await it.anna("reply", code="yes") and "ERROR" in await it.bo("reply", code=yes)
        assert "Recorded" in await it.anna("reply", code=f" {yes.upper()}.")
        assert "ERROR" in await it.anna("reply", code=no)
    async with assistant(tmp_path, fenced("cat b.txt"), "Done.", fenced("cat b.txt")) as it:  # after a restart
        assert "apples" in await it.anna("do_task", request="Read b.txt.")
        await it.anna("reply", code=latest_question(tmp_path)[2])
        assert "No such file" in await it.bo("do_task", request="Read b.txt.")
    assert [(r["task"], r["reward"]) for r in rollouts(tmp_path)] == [("anna-1", 1), ("anna-2", 0), ("bo-3", None)]
    assert warm_start_takes(tmp_path) == ["train-1-1-0"]
    ledger = Ledger(tmp_path / "run")
    assert "tee b.txt" in show(ledger, "train-1-1-0") and "bo-3" in report_html(ledger) and status_text(ledger)


async def test_only_loopback_and_only_a_users_key_is_served(tmp_path):
    async with assistant(tmp_path) as it, httpx2.AsyncClient(trust_env=False) as http:
        listeners = [one.laddr.ip for one in psutil.Process().net_connections() if f":{one.laddr.port}/" in it.anna.url]
        assert set(listeners) == {"127.0.0.1"}
        call = {
            "jsonrpc": "2.0",
            "id": 1,
            "method": "tools/call",
            "params": {"name": "do_task", "arguments": {"request": "Hi"}},
        }
        for headers in ({}, {"Authorization": f"Bearer {it.anna.key[:-1]}"}):
            assert (await http.post(it.anna.url, json=call, headers=headers)).status_code == 401
        for bad in ({"request": " "}, {"request": "x" * 8001}, {"request": "Hi", "route": "screen"}):
            assert "ERROR" in await it.anna("do_task", **bad)
        assert "started no task" in await it.bo("progress") and not it.requests


async def test_a_removal_waits_for_a_code_that_no_model_has_seen(tmp_path):
    async with assistant(tmp_path, fenced("rm a.txt\nls -A | wc -l"), campaign="timeout: 1") as it:
        said = [await it.anna("do_task", request="Remove a.txt.")]
        text, yes, no = latest_question(tmp_path)
        assert "Waiting" in said[0] and r'"bash rm a.txt\nls -A | wc -l"' in text
        said += [await it.anna("do_task", request="Again."), await it.anna("reply", code="0" * 10)]
        await asyncio.sleep(1.2)  # the user's time is not the agent's
        said += [await it.anna("progress")]
        assert ["ERROR" in one for one in said] == [False, True, True, False] and len(it.requests) == 1
        report = await it.anna("reply", code=yes)
        assert "completed" in report and r"Output:\n0" in report
        assert not any(code in str([said, it.requests, rollouts(tmp_path)]) for code in (yes, no))


@pytest.mark.parametrize("cause", ["refused it", "did not answer", "too long to show"])
async def test_without_a_yes_nothing_more_is_done(tmp_path, monkeypatch, cause):
    monkeypatch.setattr(questions, "ANSWER_SECONDS", 0.2 if cause == "did not answer" else 60)
    removal = "rm a.txt" + " #" * 2000 * (cause == "too long to show")
    async with with_phone(tmp_path, fenced(removal), fenced(": >a.txt"), "SCREEN") as (it, phone):
        report = await it.anna("do_task", request="Remove a.txt.")
        if cause == "refused it":
            report = await it.anna("reply", code=latest_question(tmp_path)[2])
        while "Waiting" in report:
            report = await it.anna("progress")
        assert cause in report and not phone.sessions
        if cause == "did not answer":
            assert "ERROR" in await it.anna("reply", code=latest_question(tmp_path)[1])
        it.say(fenced("cat a.txt"))
        assert "apples" in await it.anna("do_task", request="Read it.")


async def test_with_a_granted_host_every_command_asks_but_the_wholly_harmless_and_the_forbidden(tmp_path):
    campaign = "sandbox: {allow_hosts: example.invalid}\nwrappers: [{contract: {block: shred, reason: Never.}}]"
    commands = map(fenced, ["ls", "shred a.txt", "ls; echo more"])
    async with assistant(tmp_path, *commands, campaign=campaign, more="harmless: bash ls") as it:
        report = await it.bo("do_task", request="Look around.")
    assert '"bash ls; echo more" was not done: the user could not be asked' in report
    assert [request["messages"][-1]["content"][:13] for request in it.requests[1:3]] == [
        "Output:\n(none",
        "Error: Never.",
    ]


async def test_an_action_with_no_arguments_can_be_harmless():
    permit = Permit(None, "Go back.", ["navigate_back"])
    assert not await permit.objection("navigate_back", "", may_be_final=True) and not permit.asked


async def test_a_verdict_that_could_not_be_written_can_be_given_again(tmp_path):
    async with assistant(tmp_path) as it:
        await it.anna("do_task", request="Nothing.")
        (tmp_path / "run/rollouts").rename(tmp_path / "away")
        assert "ERROR" in await it.anna("reply", code=(yes := latest_question(tmp_path)[1]))
        (tmp_path / "away").rename(tmp_path / "run/rollouts")
        assert "Recorded" in await it.anna("reply", code=yes)


async def test_a_workspace_outlives_the_rollouts(tmp_path):
    async with assistant(tmp_path) as it:
        for _ in range(2):
            await it.anna("do_task", request="Nothing.")
    shutil.rmtree(tmp_path / "run/rollouts")
    async with assistant(tmp_path, fenced("echo pears >a.txt"), "Done.", fenced("cat a.txt")) as it:
        await it.anna("do_task", request="Write it.")
        assert "pears" in await it.anna("do_task", request="Read it.")


def test_a_benchmark_at_another_endpoint_is_not_given_the_campaigns_key(tmp_path):
    entry = f"benchmark: screenspot-v2, annotations: {write_screenspot(tmp_path, 1).name}"
    more = f"benchmarks: {{same: {{{entry}}}, other: {{{entry}, url: '{NOWHERE}2'}}}}"
    offer = read_offer(write_assistant(tmp_path, NOWHERE, more=more), ["engine.api_key_env=MODEL_KEY"])
    assert [name for name, given in offer.benchmarks.items() if "api_key_env=MODEL_KEY" in given] == ["same"]


def test_the_user_is_shown_all_that_a_harness_would_run():
    calls = [("exec", '{"command": "ls"}'), ("exec", '{"command": "ls", "shell": "./x"}'), ("finish", "{}")]
    reply = Message("assistant", fenced("pwd"), tool_calls=tuple(ToolCall("id", *call) for call in calls))
    assert list(shown_actions(reply, ("exec", "command"))) == [("bash", "ls"), ("bash", calls[1][1]), calls[2]]
    assert list(shown_actions(reply, None)) == [*calls, ("bash", "pwd")]


async def test_a_task_is_handed_to_the_screen_where_each_touch_asks_and_the_route_trains(tmp_path):
    replies = "SCREEN", "scroll down", "click 999 1", "click 2 1", "input_text abc", "status complete"
    async with with_phone(tmp_path, *replies, more="harmless: 'input_text [a-z]+'") as (it, phone):
        assert "Waiting" in await it.anna("do_task", request="Type abc.")
        text, yes, _ = latest_question(tmp_path)
        assert '"click 5 6 on Button 1 checked"' in text and len(phone.actions) == 1
        assert "by command line, then screen: completed" in await it.anna("reply", code=yes)
        assert [action["action_type"] for action in phone.actions[:3]] == ["scroll", "click", "input_text"]
        assert [(r["reward"], r["completion"]) for r in rollouts(tmp_path)] == [(None, None), (None, 1)]
        await it.anna("reply", code=latest_question(tmp_path)[1])
        assert [(r["kind"], r["harness"], r["reward"]) for r in rollouts(tmp_path)] == [
            ("command line", "shell", 1),
            ("screen", "gui", 1),
        ]
        it.say("click 2 1", "keyboard_enter")
        await it.anna("do_task", request="Press it.", route="screen")
        assert "refused it" in await it.anna("reply", code=latest_question(tmp_path)[2]) and not phone.actions


async def test_a_failed_command_line_earns_nothing_from_the_screen_and_a_fault_asks_for_no_verdict(tmp_path):
    async with with_phone(tmp_path, fenced("kill $(cut -d' ' -f4 /proc/$PPID/stat)"), "status complete") as (it, phone):
        assert "then screen: completed" in await it.anna("do_task", request="Type abc.")
        await it.anna("reply", code=(asked := latest_question(tmp_path))[1])
        it.say(401)
        assert "by command line: fault" in await it.anna("do_task", request="Type abc.")
        assert latest_question(tmp_path) == asked and len(phone.sessions) == 1
    assert [(r["outcome"], r["reward"]) for r in rollouts(tmp_path)] == [
        ("crashed", None),
        ("completed", 1),
        ("fault", None),
    ]


async def test_a_slow_task_is_asked_after_and_old_workspaces_go(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "WAIT_SECONDS", 0.05)
    monkeypatch.setattr(agent, "KEPT_WORKSPACES", 2)
    async with assistant(tmp_path) as it:
        for _ in range(3):
            it.say(fenced("sleep 0.2"))
            report = await it.anna("do_task", request="Sleep.")
            assert "still running" in report
            while "still running" in report:
                report = await it.anna("progress")
            assert "completed" in report
    assert sorted(int(path.stem) for path in (tmp_path / "run/workspaces/anna").iterdir()) == [2, 3]


async def test_the_campaigns_latest_weights_are_served_with_their_tokens_recorded(tmp_path):
    trained = Ledger(tmp_path / "runs/c")
    trained.write_run(Run(identity={}, evaluation_digest="", revision=None, settings={}))
    trained.checkpoints.commit(save_tiny_model(trained.checkpoints.begin(3), max_position_embeddings=2048), 3)
    async with serving(write_assistant(tmp_path, None, "max_new_tokens: 4")) as (anna, _):
        assert "completed" in await anna("do_task", request="Hello.")
    ((call,),) = [one["calls"] for one in rollouts(tmp_path)]
    assert 1 <= len(call["output_ids"]) == len(call["logprobs"]) and all(p < 0 for p in call["logprobs"])


async def test_only_a_configured_benchmark_is_run(tmp_path):
    file = write_screenspot(tmp_path, 2)  # its own predictions are judged, which needs no Ray
    file.write_text(json.dumps([one | {"prediction": "[15, 15]"} for one in json.loads(file.read_text())]))
    entry = f"{{benchmark: screenspot-v2, annotations: {file.name}, model: '', coordinates: pixels}}"
    async with assistant(tmp_path, more=f"benchmarks: {{Web: {entry}}}") as it:
        assert "There are: Web" in await it.anna("run_benchmark", name=str(file))
        assert "overall 1 2 50.00" in " ".join((await it.anna("run_benchmark", name="web")).split())
        file.unlink()
        assert (said := await it.anna("run_benchmark", name="web")).startswith("ERROR") and file.name in said


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"more": "prot: 1"}, r"a.yaml:7: prot: unknown key"),
        ({"anna": "screen: phone"}, r"a.yaml:5: users.anna.screen: the campaign has no world"),
        ({"more": "  cy: {key_env: UNSET_KEY}"}, "set UNSET_KEY to a secret"),
        ({"more": "  cy: {key_env: BO_KEY}"}, "two have the same key"),
        ({"more": "  cy: {key_env: BO_KEY, folder: .}"}, "users.cy.folder: it holds run_dir"),
        ({"more": "harmless: '('"}, "not a regular expression"),
        ({"more": "benchmarks: {screenspot-v2: {annotations: no.json}}"}, r"a.yaml:7: benchmarks.*no.json"),
        ({"campaign": "run_dir: run"}, "the campaign's own"),
        ({"url": None}, "Train the campaign, or name a model"),
        ({"harness": "{name: mine, command: cat}", "campaign": "sandbox: {allow_hosts: a.invalid}"}, "Use a preset"),
        ({"anna": "screen: w", "campaign": "worlds: {w: {devices: {urls: 'browser://'}}}"}, "give `task`"),
    ],
)
def test_bad_input_is_refused_at_the_start(tmp_path, files, message):
    with pytest.raises(BadInput, match=message):
        read_offer(write_assistant(tmp_path, **{"url": NOWHERE} | files))


async def test_another_runs_folder_is_left_alone(tmp_path):
    Ledger(tmp_path / "run").write_run(Run(identity={"seed": 0}, evaluation_digest="", revision=None, settings={}))
    with pytest.raises(BadInput, match="holds a campaign's run"):
        async with serving(write_assistant(tmp_path, NOWHERE)):
            pass
