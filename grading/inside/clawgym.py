"""A ClawGym task's own script, as a reward function. The script prints the score last."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def reward(task: dict, reply: str, transcript: list, workspace: Path) -> float:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as payload:
        json.dump({"final_message": reply, "metadata": task["metadata"], "transcript": transcript}, payload)
        payload.flush()
        env = dict(os.environ, OPENCLAW_REWARD_PAYLOAD=payload.name)
        done = subprocess.run(["bash", "-c", task["script"]], env=env, stdout=subprocess.PIPE, check=False)
    sys.stdout.buffer.write(done.stdout)
    if done.returncode:
        sys.exit(f"The task's script exited with status {done.returncode}.")
    return float(done.stdout.rstrip().rpartition(b"\n")[2])
