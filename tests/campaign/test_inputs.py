import json
import math
import os
import re

import pytest

from campaign.file import read_campaign
from campaign.plan import read_plan
from trees.errors import BadInput

CAMPAIGN = "model: some/model\ntasks: tasks.jsonl\nharnesses: [shell]\n"
TASK = {"id": "a", "prompt": "Say é\u2028.", "files": {"a.txt": "hi\n"}, "verify": "true"}


def plan_of(folder, campaign=CAMPAIGN, tasks=(TASK,), overrides=()):
    lines = tasks if isinstance(tasks, str) else "\n".join(json.dumps(task, ensure_ascii=False) for task in tasks)
    (folder / "tasks.jsonl").write_bytes(lines.encode(errors="surrogateescape"))
    (folder / "c.yaml").write_bytes(campaign.encode())
    return read_plan(read_campaign(folder / "c.yaml", overrides), "train")


def test_files_as_people_save_them_read_like_clean_ones(tmp_path):
    clean = plan_of(tmp_path, CAMPAIGN + "learning_rate: 0.00002\n")
    campaign = (
        "\ufeff# mine\r\n\r\nModel: some/model\r\ntasks: ./tasks.jsonl\r\nharnesses: Shell\r\nalgorithm: GRPO\r\n"
    )
    line = json.dumps({key.title(): value for key, value in TASK.items()} | {"solution": None}, ensure_ascii=False)
    untidy = plan_of(tmp_path, campaign + "learning_rate: 2e-5\r\nsandbox:\r\n", f"\ufeff\r\n{line}  \r\n \r\n")
    assert (untidy.tasks, untidy.harnesses, untidy.identity()) == (clean.tasks, clean.harnesses, clean.identity())
    assert untidy.settings.learning_rate == clean.settings.learning_rate


def test_tasks_exported_from_a_table_or_joined_from_files_read_like_clean_ones(tmp_path):
    other = {"id": "b", "prompt": "Go.", "score": "echo 1", "turns": [{"user": "On."}]}
    padded = [
        TASK | {"files": TASK["files"] | {"b.txt": None}, "score": math.nan, "messages": None},
        other | {"verify": math.nan, "turns": [{"User": "On.", "checklist": None}], "rules": None},
    ]
    joined = "".join(f"\ufeff{json.dumps(line)}\r\n" for line in padded)
    assert plan_of(tmp_path, tasks=joined).tasks == plan_of(tmp_path, tasks=[TASK, other]).tasks


def test_an_override_has_no_comments(tmp_path):
    assert plan_of(tmp_path, overrides=["run_dir=Bo's try #2"]).settings.run_dir.name == "Bo's try #2"


def test_tasks_with_the_same_tools_hold_them_once(tmp_path):
    lines = [{"prompt": "Go.", "verify": "true", "tools": [{"name": "f"}]}] * 2
    first, second = plan_of(tmp_path, CAMPAIGN.replace("shell", "tools"), lines).tasks
    assert first.world.simulation.tools is second.world.simulation.tools


def test_paths_are_relative_to_where_they_were_written(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert plan_of(tmp_path).settings.run_dir == tmp_path / "runs/c"
    settings = plan_of(tmp_path, overrides=["run_dir=007", "sandbox.slots=3", "harnesses=[shell]"]).settings
    assert (settings.run_dir, settings.sandbox.slots) == (tmp_path / "here/007", 3)


@pytest.mark.parametrize(
    ("more", "error"),
    [
        ("lerning_rate: 1", "c.yaml:4: lerning_rate: unknown key. Did you mean learning_rate?"),
        ("sandbox:\n  memory: 1", "c.yaml:5: sandbox.memory: unknown key. Did you mean memory_mb?"),
        ("kl: 0.1", "Did you mean learner.kl?"),
        ("learner.kl: 1", "In a file, write it as learner: {kl: ...}"),
        ("mcp_servers: {files: {comand: x}}", "mcp_servers.files.comand: unknown key. Did you mean command?"),
        ("eval_tasks: ~nobodyatall/t", "~nobodyatall/t: No such file"),
        ("top_p: 0.9", "top_p: unknown key"),
        ("steps: many", "c.yaml:4: steps: input should be a valid integer"),
        ("learning_rate: nan", "finite"),
        ("steps: 1\nSteps: 2", "c.yaml:5: steps is given twice"),
        ("steps: [1", "c.yaml:4: this is not valid YAML"),
        ("a: &a [*a]", "nested too deeply"),
        pytest.param("a: " + "[" * 900, "c.yaml:4: this is not valid YAML: it is nested too deeply", id="deep"),
        ("mcp_servers:\n  a: ! grep x", "c.yaml:5: this is not valid YAML: it takes ! for a tag"),
        ("steps:\xa03\nseed: 1", "Line 4 has a no-break space"),
        ('run_dir: "a\\0"', "c.yaml:4: run_dir: 'a\\x00' is too long for a path, or holds a NUL"),
        ("temperature: 0", "c.yaml:4: temperature: training needs samples that differ"),
        ("eval_tasks: nowhere.jsonl", "nowhere.jsonl: No such file"),
        ("reward: nowhere.py:f", "c.yaml:4: reward: "),
    ],
)
def test_a_bad_campaign_file_names_the_place_and_the_cause(tmp_path, more, error):
    with pytest.raises(BadInput, match=re.escape(error)):
        plan_of(tmp_path, CAMPAIGN + more)


@pytest.mark.parametrize(
    ("override", "error"),
    [
        ("step=3", "the command line: step: unknown key. Did you mean steps?"),
        ("steps", "not of the form key=value"),
        ("harnesses=[shel]", "Did you mean shell?"),
        ("harnesses=[shell, shell]", "two harnesses are named shell"),
        ("harnesses=[{name: m, comand: x}]", "Did you mean command?"),
        ("harnesses=[{name: m, command: x, files: [gone.py]}]", "gone.py: No such file"),
        ("model=./nowhere", "neither a model's folder"),
    ],
)
def test_a_bad_override_says_so(tmp_path, override, error):
    with pytest.raises(BadInput, match=re.escape(error)):
        plan_of(tmp_path, overrides=[override])


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("{oops", "not valid JSON at column 2"),
        ("[]", "a task is a JSON object"),
        ("\udce9", "the file is not UTF-8"),
        (TASK, "id: 'a' is already used at "),
        ({"promt": "x", "verify": "true"}, "promt: unknown key. Did you mean prompt?"),
        ({"prompt": "x", "verify": "true", "verify_file": {}}, "verify_file: unknown key. Did you mean verify_files?"),
        ({"prompt": "x", "checklist": ["Good?"], "file": {}}, "file: unknown key. Did you mean files?"),
        ({"prompt": "x", "verify": "true", "sytem": "Be brief."}, "sytem: unknown key. Did you mean system?"),
        (
            {"prompt": "x", "verify": "true", "tools": [{"name": "f", "paramters": {}}]},
            "tools.0: paramters: unknown key",
        ),
        ({"prompt": "x", "score": 0.9}, "score: input should be a valid string, not 0.9"),
        pytest.param("[" * 999, "the JSON is nested too deeply", id="deep"),
        ({"prompt": "x"}, "the task needs verify, score, reward, rubric, checklist or world"),
        ({"prompt": "x", "verify": "true", "score": "echo 1"}, "a task has one verifier"),
        ({"prompt": "x", "verify": " "}, "verify: a command must not be blank"),
        ({"prompt": "x", "verify": "true", "files": {"../x": ""}}, "files: '../x' is not the name of a file inside"),
        ({"prompt": "x", "verify": "true", "files": {"a": "", "a/b": ""}}, "files: 'a' is both a file and a folder"),
        ({"prompt": "\ud800", "verify": "true"}, "a string holds half of a surrogate pair"),
    ],
)
def test_a_bad_task_names_its_line(tmp_path, line, error):
    with pytest.raises(BadInput, match=re.escape(f"tasks.jsonl:3: {error}")):
        plan_of(tmp_path, tasks=f"{json.dumps(TASK)}\n\n{line if isinstance(line, str) else json.dumps(line)}")


def test_a_reward_file_is_checked_and_never_run_on_the_host(tmp_path):
    (tmp_path / "r.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef reward(*_): return 1")
    plan = plan_of(tmp_path, CAMPAIGN + "reward: r.py:reward", [TASK, {"prompt": "x", "answer": 7}])
    assert [task.verifier.kind for task in plan.tasks] == ["verify", "reward"]
    assert not (tmp_path / "ran").exists()
    with pytest.raises(BadInput, match=r"defines no function rewards\. Did you mean reward"):
        plan_of(tmp_path, CAMPAIGN + "reward: r.py:rewards")


def test_yaml_merges_empty_files_and_arguments(tmp_path):
    harnesses = "[&a {name: a, command: run, args: [a b], files: {__init__.py: }}, {<<: *a, name: b}]"
    first, second = plan_of(tmp_path, CAMPAIGN.replace("[shell]", harnesses)).harnesses
    assert (second.name, second.program) == ("b", first.program)
    assert (first.program.command, first.program.files) == ("run 'a b'", {"__init__.py": b""})


def test_a_harness_brings_the_script_that_it_names_or_the_files_that_it_lists(tmp_path):
    (tmp_path / "lib").mkdir()
    for name in ("agent.py", "other.py", "lib/tools.py", "lib/.env"):
        (tmp_path / name).write_text(name)
    harnesses = "[{name: a, command: python3 ./agent.py}, {name: b, command: true, files: [lib, other.py]}]"
    named, listed = plan_of(tmp_path, CAMPAIGN.replace("[shell]", harnesses)).harnesses
    assert (named.program.files, named.train) == ({"agent.py": b"agent.py"}, "all")
    assert set(listed.program.files) == {"lib/tools.py", "other.py"}


def test_a_harness_folder_that_cannot_be_read_is_named_and_not_left_out(tmp_path, monkeypatch):
    def scandir(folder, real=os.scandir):
        if os.path.basename(folder) == "prompts":
            raise PermissionError(13, "Permission denied")
        return real(folder)

    (tmp_path / "lib/prompts").mkdir(parents=True)
    monkeypatch.setattr(os, "scandir", scandir)  # root could read it, whatever its mode
    with pytest.raises(BadInput, match="lib/prompts: Permission denied"):
        plan_of(tmp_path, CAMPAIGN.replace("[shell]", "[{name: a, command: true, files: [lib]}]"))
