"""Notes are drawn from the right rollouts, and reach the right prompts."""

import asyncio
import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from campaign.ledger import Ledger, Run
from campaign.skills.bank import Bank, Note
from campaign.skills.comparison import compare
from campaign.summaries import Result, Summary
from launch import app
from tests.campaigns import plan_of
from tests.endpoints import fake_endpoint
from tests.records import add_call, rollout
from trees.errors import BadInput, Failure
from trees.messages import Message


def recorded(folder, *rollouts):
    """Each is a split, a task, a reward and a number of steps. Its replies spell all that out."""
    ledger = Ledger(folder)
    ledger.write_run(Run(identity={}, evaluation_digest="", revision=None, settings={}))
    for number, (split, task, reward, steps) in enumerate(rollouts):
        calls, reply = [], Message("assistant", f"{split} {task} {reward} {steps}")
        for _ in range(steps):
            add_call(calls, [1], [2])
        one = rollout(reward, [replace(call, reply=reply) for call in calls], name=f"{split}-1-0-{number}")
        ledger.write_rollout(replace(one, task=task, split=split))


async def extracted(folder, *options, failing="nothing"):
    def answer(request):
        shown = {role: own[-1]["content"] for role, own in json.loads(request["messages"][1]["content"]).items()}
        notes = [{"title": "T", "description": "D", "content": json.dumps(shown, sort_keys=True)}] * 4
        return 400 if failing in str(shown) else json.dumps({"notes": notes})

    async with fake_endpoint(answer) as server:
        words = [str(folder), str(folder / "bank.jsonl"), "--model", "big", "--url", server.url, *options]
        await asyncio.to_thread(CliRunner().invoke, app, ["skills", "extract", *words], catch_exceptions=False)
    return list(map(json.loads, (folder / "bank.jsonl").read_text().splitlines())), server.requests


async def test_notes_come_from_the_shortest_success_and_the_longest_failure_and_never_from_held_out(tmp_path):
    own = [(1, 3), (1, 2), (0, 4), (0.5, 5), (0, 1), (None, 9), (1, 0)]
    others = ("eval", "a", 1, 1), ("eval", "secret", 0, 2), ("rig", "b", 0, 1)
    recorded(tmp_path, *(("train", "a", *one) for one in own), *others)
    with pytest.raises(Failure, match=r"1 written.*1 failed"):
        await extracted(tmp_path, failing="rig b")
    (a, b), requests = await extracted(tmp_path)
    assert json.loads(a["notes"][0]["content"]) == {"success": "train a 1 2", "failure": "train a 0.5 5"}
    assert json.loads(b["notes"][0]["content"]) == {"failure": "rig b 0 1"}
    assert (len(requests), len(a["notes"]), a["model_labelled"]) == (1, 3, {"notes": "big"})


async def test_an_evaluation_is_read_only_if_asked_and_its_notes_never_reach_the_same_tasks(tmp_path):
    recorded(tmp_path, ("eval", "a", 1, 1))
    with pytest.raises(BadInput, match="add --from-eval"):
        await extracted(tmp_path)
    await extracted(tmp_path, "--from-eval")
    with pytest.raises(BadInput, match="no notes here but from the tasks that are held out"):
        plan_of(tmp_path, [{"id": "a", "prompt": "Go.", "verify": "true"}], "skills: bank.jsonl")


def test_the_five_most_relevant_go_before_the_task_in_training_and_evaluation(tmp_path):
    notes = [{"Title": f"Files {n}", "content": "Quote a file."} for n in range(7)]
    notes += [{"title": "Sorting", "content": "Sort a file with sort -o."}, {"title": "Fly", "content": "Book early."}]
    bank = "\ufeff" + "\r\n\r\n".join(map(json.dumps, [*notes, notes[0]]))
    tasks = [{"prompt": "SORT this file.", "verify": "true"}, {"prompt": "Unrelated?", "verify": "true"}]
    plan = plan_of(tmp_path, tasks, "skills: bank.jsonl\ntasks_per_step: 2", bank_jsonl=bank)
    briefed, plain = (assignment.task.prompt for assignment in plan.evaluation(0))
    headings = [line[3:] for line in briefed.splitlines() if line.startswith("## ")]
    assert headings == ["Sorting", "Files 0", "Files 1", "Files 2", "Files 3", "The task"]
    assert briefed.endswith("\nSORT this file.") and plain == "Unrelated?"
    assert {assignment.task.prompt for assignment in plan.training(1)} == {briefed, plain}
    assert plan.evaluation_digest() != replace(plan, skills=None).evaluation_digest()
    with pytest.raises(BadInput, match=r"bank\.jsonl:2: content: this is required"):
        plan_of(tmp_path, tasks, "skills: bank.jsonl", bank_jsonl='\n{"title": "x"}')


def test_text_with_no_spaces_or_no_words_is_searched():
    bank = Bank((Note(title="?", content="!"), Note(title="预订酒店", content="先查空房")))
    assert (bank.relevant("请帮我订一家酒店"), bank.relevant("?!")) == ([bank.notes[1]], [])


def test_a_comparison_counts_only_the_last_attempt_at_each_rollout(tmp_path):
    def evaluate(plan):
        ledger, last = Ledger(plan.settings.run_dir), rollout(float(bool(plan.skills)), name="eval-0-0-0-retry1")
        ledger.write_rollout(replace(last, id="eval-0-0-0", outcome="crashed", reward=0.0))
        ledger.write_rollout(last)
        ledger.write_evaluation(Result.of(0, [Summary.of(last)]))

    tasks, bank = [{"prompt": "Go.", "verify": "true"}], '{"title": "Go", "content": "Go."}'
    assert "by +1.000" in compare(plan_of(tmp_path, tasks, "skills: bank.jsonl", bank_jsonl=bank), evaluate)
