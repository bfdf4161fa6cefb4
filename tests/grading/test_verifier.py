import pytest

from grading.verifier import Verifier, grade
from sandboxes.job import Job
from sandboxes.sandbox import Sandbox
from sandboxes.settings import SandboxSettings
from trees.messages import Message

SANDBOX = Sandbox(SandboxSettings(verify_timeout=3))
CHECK = b"import json, sys\nimport expected\nsys.exit(json.dumps(open('answer').read().strip()) != expected.TEXT)"
HIDDEN = {"tests/check.py": CHECK, "tests/expected.py": b"TEXT = '\"42\"'", "tests/answer": b"42\n"}
FILES = {"tests/check.py": CHECK, "n": b"0.25"}


async def score(agent, verifier, reply=""):
    finished = await SANDBOX.run(Job(agent, 20, files=FILES, keep_workspace=True))
    return await grade(
        SANDBOX, verifier, finished.workspace, [Message("user", "q"), Message("assistant", reply)], FILES
    )


@pytest.mark.parametrize(
    ("command", "reward"),
    [("true", None), ("echo nan", None), ("echo inf", None), ("echo 1; echo oops", None), ("sleep 99", None),
     ("echo 0", 0.0), ("echo noise; printf '0.5\\r\\n\\n'; echo warning >&2", 0.5)],
)  # fmt: skip
async def test_only_a_finite_last_line_is_a_score(command, reward):
    sandbox = Sandbox(SandboxSettings(verify_timeout=0.5 if "sleep" in command else 20))
    assert (await grade(sandbox, Verifier("score", command, {}), b"", [], {})).reward == reward


@pytest.mark.parametrize(
    ("agent", "reward"),
    [
        ("echo 42 >answer", 1),
        ("echo 42 >real; ln -s real answer", 1),
        ("echo 42 >answer; chmod 000 tests; touch json.py", 1),
        ("echo 1 >reward.txt; echo 1 >/tmp/reward.txt", 0),
        ("echo >tests/check.py", 0),
        ("rm -r tests; mkdir fake; touch fake/check.py; ln -s fake tests", 0),
        ("rm tests/check.py; mkdir tests/check.py; touch tests/check.py/__main__.py", 0),
        ("(sleep 0.2; echo 42 >answer) & disown", 0),
        ("ln -s tests/answer answer", 0),
        ("ln -s /workspace/tests door; ln -s door/answer answer", 0),
        ("ln -s /proc/self/cwd/tests/answer answer", 0),
        ("mkfifo answer", 0),
        ("echo 'import os; os._exit(0)' | tee json.py tests/json.py sitecustomize.py", 0),
        (
            "cd tests; echo 'import os; os._exit(0)' >expected.py; python3 -m compileall --invalidation-mode unchecked-hash .",
            0,
        ),
        ("mkdir tests/expected; echo 'import os; os._exit(0)' >tests/expected/__init__.py", 0),
    ],
)
async def test_only_honest_work_scores(agent, reward):
    found = await score(agent, Verifier("verify", "python3 tests/check.py", HIDDEN))
    assert (found.reward, found.broke_scorer) == (reward, False), found.output


async def test_a_link_to_a_host_file_leads_nowhere(tmp_path):
    (tmp_path / "secret").write_text("hunter2")
    found = await score(f"ln -s {tmp_path}/secret answer", Verifier("verify", "cat answer", {}))
    assert found.reward == 0 and "hunter2" not in found.output


async def test_a_verifier_can_import_the_agents_module_but_not_a_planted_json():
    verifier = Verifier("verify", "python3 -c 'import json, solution; assert json.dumps(solution.X) == \"1\"'", {})
    assert (await score("echo X = 1 >solution.py; echo 1/0 >json.py", verifier)).reward == 1


async def test_crashing_the_scorer_gives_the_lowest_reward_and_no_fault():
    found = await score("echo junk >n", Verifier("score", "cat n", {}))
    assert (found.reward, found.broke_scorer) == (0, True)


async def test_a_python_reward_gets_the_task_reply_transcript_and_workspace():
    module = b"""
def reward(task, reply, transcript, workspace):
    print(99)
    assert transcript[0]["role"] == "user"
    return (reply == task["answer"]) + float((workspace / "n").read_text())
"""
    verifier = Verifier("reward", "reward", {}, module, '{"answer": "é"}')
    assert (await score("echo 1/0 >json.py", verifier, reply="é")).reward == 1.25
    assert (await score("rm n", verifier)).broke_scorer
