"""A hosted model is scored, and then its rollouts give a local one a warm start."""

import asyncio
import json
import subprocess
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.folders import write
from tests.jobs import ARBORL, arborl, exported, isolated
from tests.models import plain_logprobs, save_tiny_model

CAMPAIGN = """
model: model
harnesses: [shell]
tasks: a.jsonl
eval_tasks: a.jsonl
max_new_tokens: 30
dtype: float32
"""
COMMAND = "```bash\ntouch a\n```"


async def with_a_hosted_model(command):
    """Runs inside the job's own network. The model always makes the file `a`."""
    from tests.endpoints import fake_endpoint

    def answer(request):
        if (request["authorization"], request["model"]) != ("Bearer hunter2hunter2", "big"):
            return 401
        return COMMAND if request["messages"][-1]["content"].startswith("Task") else "Done."

    async with fake_endpoint(answer) as server:
        return await (await asyncio.create_subprocess_exec(*command, f"engine.url={server.url}")).wait()


def test_a_hosted_model_is_scored_and_its_successes_are_a_warm_start(tmp_path, monkeypatch):
    tasks = {name: json.dumps({"id": name, "prompt": "Make a file.", "verify": f"test -f {name}"}) for name in "ab"}
    write(
        tmp_path,
        {"c.yaml": CAMPAIGN, "a.jsonl": tasks["a"], "b.jsonl": tasks["b"], "ab.jsonl": "\n".join(tasks.values())},
    )
    monkeypatch.setenv("KEY", "hunter2hunter2")
    settings = ["model=big", "engine.api_key_env=KEY", "eval_samples=2", f"eval_tasks={tmp_path}/ab.jsonl"]
    command = [*ARBORL, "eval", tmp_path / "c.yaml", f"run_dir={tmp_path}/hosted", *settings]
    output = subprocess.check_output(isolated(sys.executable, "-m", __name__, *command), text=True)
    assert "shell: reward 0.500, pass@1 0.50 (0.09 to 0.91), pass@2 0.50 (0.09 to 0.91), 2.0 steps" in output
    assert not any(b"hunter2" in path.read_bytes() for path in (tmp_path / "hosted").rglob("*") if path.is_file())

    save_tiny_model(tmp_path / "model")
    warm = "warm_start={runs: hosted, epochs: 100, learning_rate: 5e-3}"
    assert "not held out" in arborl(tmp_path, "train", "c.yaml", warm, "run_dir=leaky", status=2)
    output = arborl(
        tmp_path, "train", "c.yaml", warm, "run_dir=run", "eval_tasks=b.jsonl", "steps=0", "temperature=0.1"
    )
    assert "training on 2 rollouts" in output
    (rollout,) = exported(tmp_path)
    call, folder = rollout["calls"][0], tmp_path / "run/warm/checkpoints/step-000001"
    assert AutoTokenizer.from_pretrained(folder).decode(call["output_ids"]) == COMMAND + "<|im_end|>"
    assert (
        plain_logprobs(AutoModelForCausalLM.from_pretrained(folder), call["prompt_ids"], call["output_ids"]).mean()
        > -0.5
    )


if __name__ == "__main__":
    sys.exit(asyncio.run(with_a_hosted_model(sys.argv[1:])))
