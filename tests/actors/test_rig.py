"""`arborl rig` on real actors, with a dialogue whose next turn the reward actor must allow."""

import asyncio
import json
import subprocess
import sys
from itertools import count

from tests.folders import write
from tests.jobs import ARBORL, arborl, exported, isolated

ERRAND = {"id": "errand", "prompt": "Make two files.", "verify": "test -f a -a -f b", "solution": "touch a && cp a b"}
TALK = {
    "id": "talk",
    "prompt": "Greet.",
    "checklist": [{"desc": "Did it?", "required": True}],
    "turns": [{"user": "Again.", "checklist": [{"command": "grep -q Again"}]}],
}


async def with_a_hosted_model(command):
    """Runs inside the job's own network. The model finishes an errand that was begun for it, every other time."""
    from tests.endpoints import fake_endpoint

    tries = count()

    def answer(request):
        if request["model"] == "judge":
            return "Yes"
        begun = "touch a" in request["messages"][-2]["content"]
        return "```bash\ntouch b\n```" if begun and next(tries) % 2 else "Done."

    async with fake_endpoint(answer) as server:
        urls = f"engine.url={server.url}", f"judge.url={server.url}"
        return await (await asyncio.create_subprocess_exec(*command, *urls)).wait()


def test_a_hard_task_gets_a_stage_and_a_dialogue_goes_on(tmp_path):
    campaign = "model: big\nharnesses: [shell]\ntasks: t.jsonl\nrun_dir: run\njudge: {model: judge}\nrig: {harden: no}"
    write(tmp_path, {"c.yaml": campaign, "t.jsonl": f"{json.dumps(ERRAND)}\n{json.dumps(TALK)}"})
    command = isolated(sys.executable, "-m", __name__, *ARBORL, "rig", tmp_path / "c.yaml")
    assert "1 of 2 tasks have a variant" in subprocess.check_output(command, text=True)
    stage = {"stage": [{"name": "bash", "arguments": {"command": "touch a"}}], "shown": True}
    assert json.loads((tmp_path / "run/rig/variants.json").read_text()) == {"errand": [stage]}
    talks = [one for one in exported(tmp_path, "run/rig") if one["task"] == "talk"]
    assert [(one["reward"], len(one["calls"])) for one in talks] == [(1, 2)] * 5
    assert "[x] turn 2" in arborl(tmp_path, "show", "run/rig", talks[0]["id"])


if __name__ == "__main__":
    sys.exit(asyncio.run(with_a_hosted_model(sys.argv[1:])))
