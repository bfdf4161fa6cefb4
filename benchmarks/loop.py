"""The whole training loop against TRL's GRPOTrainer: rollouts trained a second.

Both get the same one-turn chores, prompt, model, batch, token limit and cores, and are timed from the
first rollout to the last update. Our time includes Ray, and two sandboxes for each rollout. TRL's
reward only compares strings, and it has its faster dtype, no recomputation, and our allocator settings.
A little noise in both rewards leaves no group flat, so neither side can skip one.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

from actors.memory import KEEP_FREED_MEMORY
from benchmarks.report import MODEL, options, report
from campaign.demo import TRAIN_NAMES, chores
from campaign.ledger import Ledger
from sandboxes.inside.shell_agent import EXAMPLE, SYSTEM

GROUPS, GROUP_SIZE, NEW_TOKENS, LEARNING_RATE = 4, 8, 32, 1e-6
TASKS = list(islice(chores("loop", TRAIN_NAMES.split()), 200))


def ours(folder: Path, steps: int) -> float:
    noisy = ({**task, "verify": None, "score": f"{task['verify']}; echo $((!$?)).00$RANDOM"} for task in TASKS)
    (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, noisy)))
    campaign = {
        "run_dir": "run",
        "model": MODEL,
        "tasks": "tasks.jsonl",
        "harnesses": [{"name": "shell", "max_turns": 1}],
        "steps": steps,
        "tasks_per_step": GROUPS,
        "group_size": GROUP_SIZE,
        "max_new_tokens": NEW_TOKENS,
        "learning_rate": LEARNING_RATE,
    }
    (folder / "loop.yaml").write_text(json.dumps(campaign))
    subprocess.run([sys.executable, "-m", "launch", "train", folder / "loop.yaml"], check=True, stdout=sys.stderr)
    updates = [Ledger(folder / "run").update(step) for step in range(1, steps + 1)]
    assert not any(update.counts.flat_groups or "fault" in update.total.outcomes for update in updates)
    return sum(update.seconds for update in updates)


def trl(folder: Path, steps: int) -> float:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from trees.policy import choose_device, choose_dtype

    def reward(completions: list[Any], solution: list[str], **_: Any) -> list[float]:
        pairs = zip(completions, solution, strict=True)
        return [(wanted in reply[0]["content"]) + random.random() / 100 for reply, wanted in pairs]

    def prompt(task: dict[str, Any]) -> list[dict[str, str]]:
        messages = [("system", SYSTEM), *EXAMPLE, ("user", f"Task: {task['prompt']}")]
        return [{"role": role, "content": content} for role, content in messages]

    times = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            times.append(time.monotonic())

        on_step_end = on_step_begin

    config = GRPOConfig(
        str(folder / "trl"),
        model_init_kwargs={"dtype": choose_dtype("auto", choose_device())},
        per_device_train_batch_size=GROUPS * GROUP_SIZE,
        num_generations=GROUP_SIZE,
        max_completion_length=NEW_TOKENS,
        learning_rate=LEARNING_RATE,
        max_steps=steps,
        activation_checkpointing=False,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
    )
    dataset = Dataset.from_list([{"prompt": prompt(task), "solution": task["solution"]} for task in TASKS])
    GRPOTrainer(MODEL, reward_funcs=reward, args=config, train_dataset=dataset, callbacks=[Clock()]).train()
    return times[-1] - times[0]


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--trl-into", type=Path, help="run only TRL, and write its seconds into this folder")
    arguments = parser.parse_args()
    if folder := arguments.trl_into:
        (folder / "seconds").write_text(str(trl(folder, arguments.steps)))
        return
    with tempfile.TemporaryDirectory() as name:
        seconds = ours(Path(name), arguments.steps)
        command = [sys.executable, "-m", "benchmarks.loop", f"--steps={arguments.steps}", f"--trl-into={name}"]
        env = os.environ | KEEP_FREED_MEMORY | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        subprocess.run(command, check=True, stdout=sys.stderr, env=env)
        theirs = float(Path(name, "seconds").read_text())
    rollouts = arguments.steps * GROUPS * GROUP_SIZE
    rates = {
        "rollouts_a_second": round(rollouts / seconds, 2),
        "baseline_rollouts_a_second": round(rollouts / theirs, 2),
    }
    report(arguments.json, "one-turn chores, 4 x 8", "TRL GRPOTrainer", theirs, seconds, **rates)


if __name__ == "__main__":
    main()
